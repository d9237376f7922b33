"""What the numbers were measured on."""

import io

from ruamel.yaml import YAML

from devicebench.devices.kinds import KINDS
from devicebench.records import DeviceResults, ExperimentResults, Results, Run
from devicebench.report.blocks import Block, Bullets, Code, Details, Table
from devicebench.report.words import BLANK


def provenance(results: Results) -> list[Block]:
    pairs = [(cell, run) for cell in results.cells for run in cell.runs]
    machines = dict.fromkeys(
        (
            cell.device,
            _hardware(run, results.devices[cell.device]),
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
        experiment = results.experiments[name]
        data.append([name, *_workload(experiment, run)])
        notes += [f"{experiment.dataset or name}: {note}" for note in run.dataset.notes]
        notes += [f"{name}: {note}" for note in run.model.notes]
    columns = ["Experiment", "Model or task", "Parameters", "Training + test", "Dataset", "Images", "Checksum"]
    config, yaml = io.StringIO(), YAML()
    yaml.dump(results.config, config)
    return [
        Table(["Device", "Hardware", "Host", "Driver", "Image", "Date (UTC)"], [*map(list, machines)]),
        Bullets([f"{', '.join(devices)}: {software}" for software, devices in devices_by_software.items()]),
        Table(columns, data).without_blank_columns(),
        Bullets([*dict.fromkeys(notes)]),
        Details("The study, with its defaults filled in", [Code(config.getvalue().strip(), "yaml")]),
    ]


def _hardware(run: Run, device: DeviceResults) -> str:
    """The label counts accelerators, but not processes."""
    if device.count > 1 and not KINDS[device.kind].is_accelerator:
        return f"{run.hardware.label} x {device.count} processes"
    return run.hardware.label


def _workload(experiment: ExperimentResults, run: Run) -> list[str]:
    info = run.dataset
    sizes = [f"{run.model.parameters:,}", f"{info.train_count:,} + {info.test_count:,}"]
    if experiment.dataset is None:
        return [experiment.recipe["task"], *sizes, BLANK, BLANK, BLANK]
    shape = f"{info.channels} x {info.height} x {info.width}"
    return [experiment.recipe["model"], *sizes, experiment.dataset, shape, info.checksum[:16]]
