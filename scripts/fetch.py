"""Download a dataset into the cache."""

from devicebench.stage import stage

with stage(__doc__, "dataset") as (study, arguments):
    from devicebench.fetch.job import fetch_dataset

    fetch_dataset(study, arguments.dataset)
