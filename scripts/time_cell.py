"""Take one short timing of a cell."""

from devicebench.stage import stage

with stage(__doc__, "cell", "round") as (study, arguments):
    from devicebench.timing.measure import time_cell

    time_cell(study, study.cell(arguments.cell), arguments.round)
