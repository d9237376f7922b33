"""Send one batch through an experiment's model."""

from devicebench.stage import stage

with stage(__doc__, "experiment") as (study, arguments):
    from devicebench.check.job import check_experiment

    check_experiment(study, arguments.experiment)
