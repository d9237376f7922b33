"""One way of training, in a process of its own. For each number of seconds on stdin it takes a turn."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

import peers
import task_peers
from devicebench.data.prepared import open_prepared
from devicebench.devices.runtime import open_device
from devicebench.study.model import Study
from devicebench.workload.loop import run_epoch
from devicebench.workload.setup import import_what_steps_would, set_up

PEERS = {
    "plain": ("plain", {}),
    "plain + workers": ("plain", {"workers": 2}),
    "plain + compile": ("plain", {"compiled": True}),
    "expert": ("expert", {}),
}


def peer(study: Study, recipe: dict, device: str, way: str):
    """Like `ours`, it returns the opened device, the set-up's seconds, and a turn that gives its items and seconds."""
    import_what_steps_would()
    opened, (name, options) = open_device(study.devices[device].settings), PEERS[way]
    started = opened.clock()
    if "task" in recipe:
        train = getattr(task_peers, name)(recipe, opened.device, **options)
    else:
        entry = study.prepared_entry(recipe["dataset"])
        split = open_prepared(entry).train
        # Read whole, as torchvision holds its images. Copying the memory map would count twice in the peak.
        images = np.fromfile(entry / "train.images", np.uint8).reshape(split.images.shape)
        train = getattr(peers, name)(recipe, images, split.labels, opened.device, **options)

    def turn(seconds: float) -> tuple[float, float]:
        started = opened.clock()
        return train(seconds), opened.clock() - started

    return opened, opened.clock() - started, turn


def ours(study: Study, recipe: dict, device: str, way: str):
    work, _, step, _, setup_seconds = set_up(study, study.cell(f"{recipe['name']}/{device}/{way}"), seed=0)
    numbers = itertools.cycle(range(work.epochs))

    def turn(seconds: float) -> tuple[float, float]:
        items = spent = 0.0
        while True:
            epoch = run_epoch(work, step, next(numbers), seconds - spent, lambda _: None)
            items, spent = items + epoch.items, spent + epoch.seconds
            if spent >= seconds or not epoch.complete:
                return items, spent

    return work.team.opened, setup_seconds, turn


def main(frozen: str, recipe_text: str, device: str, way: str) -> None:
    start = peer if way in PEERS else ours
    opened, setup_seconds, turn = start(Study.read(Path(frozen)), json.loads(recipe_text), device, way)
    print(json.dumps(setup_seconds), flush=True)
    for line in sys.stdin:
        items, seconds = turn(float(line))
        print(json.dumps([items / seconds, opened.peak_memory_bytes()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
