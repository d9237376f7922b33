"""A script for `devicebench.fast`. `stop_after_one_epoch` wrote step.pt, and `finish` then gave final.pt."""

import numpy as np
import torch

from devicebench.fast import Batches, TrainStep, learning_rates


def start():
    torch.manual_seed(0)
    images = np.random.default_rng(0).integers(0, 256, (50, 6, 6), dtype=np.uint8)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(32, 3))
    batches = Batches(images, np.arange(50) % 3, 16, seed=5, mean=0.5, std=0.5, crop=1, flip=True)
    techniques = ["fused_optimizer", "channels_last"]
    return TrainStep(model, batches, torch.optim.Adam, {"lr": 0.01}, techniques=techniques, label_smoothing=0.1)


def train(step, epoch):
    rate = learning_rates("cosine", 0.01, 2, len(step.batches))
    for number, batch in enumerate(step.batches.epoch(epoch), epoch * len(step.batches)):
        step(batch, rate(number))


def stop_after_one_epoch():
    step = start()
    train(step, 0)
    return step.state()


def finish(state):
    step = start()
    step.restore(state)
    train(step, 1)
    return step.model.state_dict()
