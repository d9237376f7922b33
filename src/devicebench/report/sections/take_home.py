"""Each cell's plan, and the lines that give it in the reader's own script."""

from typing import Any

from devicebench.aggregate.comparison import Comparison
from devicebench.config.optimizer import OPTIMIZERS
from devicebench.records import Run
from devicebench.report.blocks import Block, Bullets, Code, Details, Text
from devicebench.techniques import TECHNIQUES


def plans(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = []
    for cell in comparison.timed:
        if plan := cell.runs[0].plan:
            used = [f"{name}: {TECHNIQUES[name].text}" for name in plan.techniques]
            dropped = [f"Not {name}: {reason}" for name, reason in plan.dropped.items()]
            one = [Text("These lines drive one of the devices.")] * (cell.device.count > 1)
            title = comparison.label(cell) + ", pinned" * plan.pinned
            blocks.append(Details(title, [Bullets(used + dropped), *one, Code(lines_for(cell.runs[0]), "python")]))
    return blocks


def lines_for(run: Run) -> str:
    assert run.plan
    recipe = run.settings["experiment"]
    source = {"device": run.settings["device"]["kind"], "seed": run.seed, **(recipe["normalize"] or {})}
    source |= {key: value for key, value in recipe["augment"].items() if value}
    source |= {} if "resident" in run.plan.techniques else {"resident": False}
    optimizer, options = _named(recipe["optimizer"])
    schedule, shape = _named(recipe["schedule"])
    smoothing = f", label_smoothing={recipe['label_smoothing']}" * bool(recipe["label_smoothing"])
    techniques = [name for name in run.plan.techniques if name != "resident"]
    scheduled = schedule != "constant"
    rates = f"{schedule!r}, {options['lr']}, {recipe['epochs']}, len(batches){_keywords(shape)}"
    return "\n".join(
        [
            "import torch",
            f"from devicebench.fast import Batches, TrainStep{', learning_rates' * scheduled}",
            "",
            "# Yours: model, labels, and images as uint8 (count, height, width, channels).",
            f"batches = Batches(images, labels, {recipe['batch_size']}{_keywords(source)})",
            f"techniques = {techniques}",
            f"optimizer, options = torch.optim.{OPTIMIZERS[optimizer].class_name}, {options}",
            f"step = TrainStep(model, batches, optimizer, options, techniques=techniques{smoothing})",
            *[f"rate = learning_rates({rates})"] * scheduled,
            f"for epoch in range({recipe['epochs']}):",
            *(
                ["    for number, batch in enumerate(batches.epoch(epoch), epoch * len(batches)):"]
                if scheduled
                else ["    for batch in batches.epoch(epoch):"]
            ),
            f"        loss = step(batch{', rate(number)' * scheduled})",
            *["model.to(memory_format=torch.contiguous_format)  # For its view(...), outside the step."]
            * ("reshape_views" in techniques),
        ]
    )


def _named(section: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return section["name"], {key: value for key, value in section.items() if key != "name" and value is not None}


def _keywords(values: dict[str, Any]) -> str:
    return "".join(f", {key}={value!r}" for key, value in values.items())
