"""What people would write without devicebench. It shares no code with it.

Each function sets up, warms up, and returns `train(seconds)`, which says how many images it got through.
Compiled loops drop an epoch's short last batch, as people do to spare a second compilation.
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


def updater(loss_of, optimizer, device, compile_mode, autocast, grad_clip=None):
    """A function that takes what `loss_of` takes, updates the weights, and returns the loss."""
    if compile_mode:
        loss_of = torch.compile(loss_of, mode=compile_mode, dynamic=False)
    needs_fp16 = autocast and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if autocast:
        loss_of = torch.autocast(device.type, torch.float16 if needs_fp16 else torch.bfloat16)(loss_of)
    scaler = torch.amp.GradScaler(device.type, enabled=needs_fp16)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def update(*inputs):
        optimizer.zero_grad()  # First, since a CUDA graph's next replay overwrites the last gradients.
        loss = loss_of(*inputs)
        scaler.scale(loss).backward()
        if grad_clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, grad_clip)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return update


def timed(batches, step, warm_up, compile_mode):
    def train(seconds):
        images, end = 0, time.perf_counter() + seconds
        for batch in batches():
            images += step(*batch)
            if time.perf_counter() > end:
                break
        return images

    # With CUDA graphs the first step compiles, the second records, and only the third replays.
    for _ in range(3 if compile_mode == "reduce-overhead" else 1):
        for batch in warm_up:
            step(*batch)
    return train


def shuffled(data, recipe, workers, drop_last):
    return DataLoader(
        data,
        recipe["batch_size"],
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        drop_last=drop_last,
    )


def plain(recipe, images: np.ndarray, labels: np.ndarray, device, workers=0, compile_mode=None, autocast=False):
    """The tutorials' loop, on torchvision's own dataset classes with their arrays put in."""
    grey = images.shape[3] == 1
    data = object.__new__(datasets.MNIST if grey else datasets.CIFAR10)
    data.data, data.targets = (
        (torch.tensor(images[..., 0]), torch.tensor(labels)) if grey else (images, labels.tolist())
    )
    normalize = [transforms.Normalize(**recipe["normalize"])] if "normalize" in recipe else []
    data.transform, data.target_transform = transforms.Compose([transforms.ToTensor(), *normalize]), None
    loader = shuffled(data, recipe, workers, drop_last=bool(compile_mode))
    model = MODELS[recipe["model"]]().to(device)

    def loss_of(x, y):
        return F.cross_entropy(model(x), y)

    update = updater(loss_of, _optimizer(model, recipe), device, compile_mode, autocast)

    def step(x, y):
        update(x.to(device), y.to(device)).item()
        return len(y)

    x, y = next(iter(loader))
    warm_up, short = [(x, y)], len(labels) % len(y)
    if short and not compile_mode and device.type != "cpu":  # A CPU's turns never reach the last batch.
        warm_up.append((x[:short], y[:short]))
    return timed(lambda: loader, step, warm_up, compile_mode)


def expert(recipe, images: np.ndarray, labels: np.ndarray, device, compile_mode=None, autocast=False):
    """Resident uint8 data, channels-last, a fused optimizer, cuDNN's autotuning and no host sync."""
    torch.backends.cudnn.benchmark = True
    pixels, classes = torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device)
    model = MODELS[recipe["model"]]().to(device, memory_format=torch.channels_last)
    normalize, size = recipe.get("normalize"), recipe["batch_size"]

    def loss_of(x, y):
        x = x.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.channels_last).div_(255)
        if normalize:
            x.sub_(normalize["mean"]).div_(normalize["std"])
        return F.cross_entropy(model(x), y)

    update = updater(loss_of, _optimizer(model, recipe, fused=True), device, compile_mode, autocast)

    def step(index):
        # Gathered out here, or a CUDA graph would copy the whole dataset as its input at every step.
        update(pixels[index], classes[index])
        return len(index)

    def batches():
        return indices(len(labels), size, device, drop_last=bool(compile_mode))

    first, *_, last = batches()
    return timed(batches, step, [first, last], compile_mode)


def indices(count, size, device, drop_last):
    """One epoch's batches, each as its rows' numbers on the device."""
    order = torch.randperm(count, device=device)
    for start in range(0, count - size + 1 if drop_last else count, size):
        yield (order[start : start + size],)
