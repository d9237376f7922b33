"""A residual network that is scored after each epoch. Its arguments are the rows and the epochs."""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

rows, epochs = map(int, sys.argv[1:])
device = "cuda" if torch.cuda.is_available() else "cpu"
train = DataLoader(TensorDataset(torch.rand(rows, 1, 24, 24), torch.randint(10, (rows,))), 32, shuffle=True)
test = DataLoader(TensorDataset(torch.rand(rows // 10, 1, 24, 24), torch.randint(10, (rows // 10,))), 200)
stem, head = nn.Conv2d(1, 24, 3), nn.Linear(24, 10)
blocks = [nn.Sequential(nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU()) for _ in range(3)]
layers = nn.ModuleList([stem, *blocks, head]).to(device)
optimizer = torch.optim.SGD(layers.parameters(), lr=0.01, momentum=0.9)


def scores(images):
    x = stem(images.to(device))
    for block in blocks:
        x = x + block(x)
    return head(x.mean((2, 3)))


for epoch in range(epochs):
    layers.train()
    for images, labels in train:
        optimizer.zero_grad()
        functional.cross_entropy(scores(images), labels.to(device)).backward()
        optimizer.step()
    layers.eval()
    with torch.no_grad():
        print(epoch, sum((scores(x).argmax(1).cpu() == y).sum().item() for x, y in test))
