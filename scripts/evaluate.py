"""Score a cell's saved checkpoints on a device."""

from devicebench.stage import stage

with stage(__doc__, "cell", "device") as (study, arguments):
    from devicebench.evaluate.score import evaluate

    evaluate(study, study.cell(arguments.cell), arguments.device)
