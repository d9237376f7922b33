"""Measure a cell's training at several batch sizes."""

from devicebench.stage import stage

with stage(__doc__, "cell") as (study, arguments):
    from devicebench.sweep.job import sweep

    sweep(study, study.cell(arguments.cell))
