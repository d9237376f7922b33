"""Convert a dataset to the format that training reads."""

from devicebench.stage import stage

with stage(__doc__, "dataset") as (study, arguments):
    from devicebench.prepare.job import prepare_dataset

    prepare_dataset(study, arguments.dataset)
