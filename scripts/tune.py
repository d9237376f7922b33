"""Choose the techniques of a cell."""

from devicebench.stage import stage

with stage(__doc__, "cell") as (study, arguments):
    from devicebench.tune.choose import tune

    tune(study, study.cell(arguments.cell))
