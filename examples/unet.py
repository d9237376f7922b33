"""Segmentation with a small U-Net: images/NAME.png has its mask, with a black background, at masks/NAME.png."""

import random
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

UNIT = "images"


class Pairs(torch.utils.data.Dataset):
    def __init__(self, files, size, flips):
        self.files, self.size, self.flips = files, (size, size), flips

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        image = to_tensor(Image.open(file).convert("RGB").resize(self.size))
        mask = Image.open(file.parents[1] / "masks" / f"{file.stem}.png").convert("L")
        mask = (to_tensor(mask.resize(self.size, Image.Resampling.NEAREST)) > 0).float()
        if self.flips and random.random() < 0.5:
            image, mask = image.flip(2), mask.flip(2)
        return {"image": image, "mask": mask}


def data(folder, size=64):
    files = sorted(Path(folder, "images").glob("[!.]*"))
    random.shuffle(files)
    return Pairs(files[len(files) // 5 :], size, flips=True), Pairs(files[: len(files) // 5], size, flips=False)


def block(before, after):
    layers = [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.bottom = block(2 * width, 4 * width)
        self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))
        return self.head(x)


def model(width=16):
    return UNet(width)


def dice(found, mask):
    """The mean over the images."""
    return ((2 * (found * mask).sum((1, 2, 3)) + 1) / ((found + mask).sum((1, 2, 3)) + 1)).mean()


def predict(model, batch):
    return model(batch["image"])


def loss(model, batch):
    logits = predict(model, batch)
    return F.binary_cross_entropy_with_logits(logits, batch["mask"]) + 1 - dice(logits.sigmoid(), batch["mask"])


def metrics(model, batch):
    return {"dice": dice((predict(model, batch) > 0).float(), batch["mask"])}
