"""Build or pull the container image."""

from devicebench.stage import stage

with stage(__doc__) as (study, arguments):
    from devicebench.image.job import obtain_image

    obtain_image(study)
