"""What people would write without devicebench. It shares no code with it.

Each function sets up, warms up, and returns `train(seconds)`, which says how many images it got through.
"""

import itertools
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms


class LeNet5(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(self.conv2(x), 2))
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


class CifarCnn(LeNet5):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


def tudui():
    convolutions = [nn.Conv2d(a, b, 5, padding=2) for a, b in [(3, 32), (32, 32), (32, 64)]]
    features = [layer for convolution in convolutions for layer in (convolution, nn.MaxPool2d(2))]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(1024, 64), nn.Linear(64, 10))


class ResNet9(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [3, 64, 128, 128, 128, 256, 512, 512, 512]
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1, bias=False) for a, b in itertools.pairwise(widths))
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, widths[1:]))
        self.fc = nn.Linear(512, 10, bias=False)

    def forward(self, x):
        def layer(n, x):
            x = self.convs[n](x)
            return F.relu(self.norms[n](F.max_pool2d(x, 2) if n in (1, 4, 5) else x))

        x = layer(1, layer(0, x))
        x = layer(5, layer(4, x + layer(3, layer(2, x))))
        return self.fc((x + layer(7, layer(6, x))).amax((2, 3))) / 8


MODELS = {"lenet5": LeNet5, "tudui": tudui, "cifar-cnn": CifarCnn, "resnet9": ResNet9}
MODELS["torchvision:resnet18"] = lambda: models.resnet18(num_classes=10)


def _optimizer(model, recipe, **more):
    options = dict(recipe["optimizer"])
    return {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[options.pop("name")](
        model.parameters(), **options, **more
    )


def timed(batches, step, warm_up):
    def train(seconds):
        images, end = 0, time.perf_counter() + seconds
        for batch in batches():
            images += step(*batch)
            if time.perf_counter() > end:
                break
        return images

    for batch in warm_up:
        step(*batch)
    return train


def plain(recipe, images: np.ndarray, labels: np.ndarray, device, workers=0, compiled=False):
    """The tutorials' loop, on torchvision's own dataset classes with their arrays put in."""
    grey = images.shape[3] == 1
    data = object.__new__(datasets.MNIST if grey else datasets.CIFAR10)
    data.data, data.targets = (
        (torch.tensor(images[..., 0]), torch.tensor(labels)) if grey else (images, labels.tolist())
    )
    normalize = [transforms.Normalize(**recipe["normalize"])] if "normalize" in recipe else []
    data.transform, data.target_transform = transforms.Compose([transforms.ToTensor(), *normalize]), None
    loader = DataLoader(data, recipe["batch_size"], shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    model = MODELS[recipe["model"]]().to(device)
    optimizer, forward = _optimizer(model, recipe), torch.compile(model, dynamic=False) if compiled else model

    def step(x, y):
        loss = F.cross_entropy(forward(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        return len(y)

    x, y = next(iter(loader))
    short = len(labels) % len(y) or len(y)
    # A CPU's turns never reach the short last batch, so it need not be compiled there.
    return timed(lambda: loader, step, [(x, y), *[(x[:short], y[:short])] * (device.type != "cpu")])


def expert(recipe, images: np.ndarray, labels: np.ndarray, device):
    """Resident uint8 data, channels-last, a fused optimizer, cuDNN's autotuning and no host sync."""
    torch.backends.cudnn.benchmark = True
    pixels, classes = torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device)
    model = MODELS[recipe["model"]]().to(device, memory_format=torch.channels_last)
    optimizer, normalize = _optimizer(model, recipe, fused=True), recipe.get("normalize")

    def step(index):
        x = pixels[index].permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.channels_last).div_(255)
        if normalize:
            x.sub_(normalize["mean"]).div_(normalize["std"])
        loss = F.cross_entropy(model(x), classes[index])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return len(index)

    def batches():
        return [(index,) for index in torch.randperm(len(labels), device=device).split(recipe["batch_size"])]

    return timed(batches, step, [batches()[0], batches()[-1]])
