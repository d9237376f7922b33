"""Delete the results that the study no longer names."""

from devicebench.stage import stage

with stage(__doc__) as (study, arguments):
    from devicebench.prune.job import prune

    removed = prune(study)
    print(*(f"Deleted {path}" for path in removed), f"{len(removed)} deleted.", sep="\n")
