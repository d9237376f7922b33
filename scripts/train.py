"""Train one repeat of a cell."""

from devicebench.stage import stage

with stage(__doc__, "cell", "repeat") as (study, arguments):
    from devicebench.train.run import train

    train(study, study.cell(arguments.cell), arguments.repeat)
