"""What the numbers were measured on."""

import io

from ruamel.yaml import YAML

from devicebench.records import Results
from devicebench.report.blocks import Block, Bullets, Code, Details, Table
from devicebench.report.words import BLANK


def provenance(results: Results) -> list[Block]:
    pairs = [(cell, run) for cell in results.cells for run in cell.runs]
    machines = dict.fromkeys(
        (
            cell.device,
            run.hardware.label + f" x {results.devices[cell.device].count} processes" * _is_team(results, cell.device),
            run.hardware.host,
            run.hardware.driver or BLANK,
            run.image or "none",
            f"{run.date:%F}",
        )
        for cell, run in pairs
    )
    devices_by_software: dict[str, dict[str, None]] = {}
    for cell, run in pairs:
        software = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        devices_by_software.setdefault(software, {})[cell.device] = None
    data, notes = [], []
    for name, run in {cell.experiment: run for cell, run in pairs}.items():
        info, experiment = run.dataset, results.experiments[name]
        shape = f"{info.channels} x {info.height} x {info.width}"
        sizes = [
            f"{run.model.parameters:,}",
            experiment.dataset,
            f"{info.train_count:,} + {info.test_count:,}",
        ]
        data.append([name, experiment.recipe["model"], *sizes, shape, info.checksum[:16]])
        notes += [f"{experiment.dataset}: {note}" for note in info.notes]
    config, yaml = io.StringIO(), YAML()
    yaml.dump(results.config, config)
    return [
        Table(["Device", "Hardware", "Host", "Driver", "Image", "Date (UTC)"], [*map(list, machines)]),
        Bullets([f"{', '.join(devices)}: {software}" for software, devices in devices_by_software.items()]),
        Table(["Experiment", "Model", "Parameters", "Dataset", "Training + test", "Images", "Checksum"], data),
        Bullets([*dict.fromkeys(notes)]),
        Details("The study, with its defaults filled in", [Code(config.getvalue().strip(), "yaml")]),
    ]


def _is_team(results: Results, device: str) -> bool:
    return results.devices[device].kind == "cpu" and results.devices[device].count > 1
