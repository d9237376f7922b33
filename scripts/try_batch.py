"""Train a cell for a few steps at one batch size."""

from devicebench.stage import stage

with stage(__doc__, "cell", "request") as (study, arguments):
    from devicebench.trial.measure import try_batch

    try_batch(study, study.cell(arguments.cell), arguments.request)
