"""Download the published weights that an experiment loads."""

from devicebench.stage import stage

with stage(__doc__, "experiment") as (study, arguments):
    from devicebench.weights.job import fetch_weights

    fetch_weights(study, arguments.experiment)
