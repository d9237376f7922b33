"""Train one repeat of a cell."""

from pathlib import Path

from devicebench.stage import stage

with stage(__doc__, "cell", "repeat") as (study, arguments):
    from devicebench.train.run import train
    from devicebench.trial.advice import with_advice

    cell = study.cell(arguments.cell)
    with_advice(lambda: train(study, cell, arguments.repeat), study, cell, Path(__file__).with_name("try_batch.py"))
