"""Gather a study's records into tables."""

from devicebench.stage import stage

with stage(__doc__) as (study, arguments):
    from devicebench.aggregate.write import aggregate

    aggregate(study)
    study.layout.stamp(study.key).touch()
