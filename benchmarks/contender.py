"""One way of training, in a process of its own. For each number of seconds on stdin it takes a turn."""

import json
import sys
from pathlib import Path

import numpy as np

import peers
from devicebench.devices.runtime import clock, open_device
from devicebench.devices.team import Team
from devicebench.records import Plan
from devicebench.study.model import Study
from devicebench.workload.loop import run_epoch
from devicebench.workload.workload import Workload

PEERS = {
    "plain": peers.plain,
    "plain + workers": lambda *arguments: peers.plain(*arguments, workers=2),
    "plain + compile": lambda *arguments: peers.plain(*arguments, compiled=True),
    "expert": peers.expert,
}


def main(frozen: str, recipe_text: str, device_name: str, way: str) -> None:
    study, recipe = Study.read(Path(frozen)), json.loads(recipe_text)
    team = Team(open_device(study.devices[device_name].settings))
    work = Workload.of(study, recipe["name"], team)
    started = clock(work.device)
    if way in PEERS:
        # Read whole, as torchvision holds its images. Copying the memory map would count twice in the peak.
        images = np.fromfile(study.prepared_entry(recipe["dataset"]) / "train.images", np.uint8)
        train = PEERS[way](recipe, images.reshape(work.data.train.images.shape), work.data.train.labels, work.device)
    else:
        cell = study.cell(f"{recipe['name']}/{device_name}/{way}")
        techniques = Plan.read(study.layout.plan(cell.folder)).techniques if cell.is_tuned else None
        step = work.step(work.model(0), work.batches(0, techniques), techniques or [])
    print(json.dumps(clock(work.device) - started), flush=True)

    for turn, line in enumerate(sys.stdin):
        if way in PEERS:
            started = clock(work.device)
            images, seconds = train(float(line)), clock(work.device) - started
        else:
            epoch = run_epoch(step, turn, lambda _: recipe["optimizer"]["lr"], team, float(line), lambda _: None)
            images, seconds = epoch.rows, epoch.seconds
        print(json.dumps([images / seconds, team.opened.peak_memory_bytes()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
