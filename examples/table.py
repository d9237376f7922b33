"""Regression on a table: one column of a CSV file from all the others."""

import pandas as pd
import torch
from torch import nn
from torch.utils.data import TensorDataset

UNIT = "rows"


def data(path, column):
    table = pd.read_csv(path)
    values = torch.tensor(table.pop(column).to_numpy("float32"))
    features = torch.tensor(pd.get_dummies(table).to_numpy("float32"))
    test, train = torch.randperm(len(values)).tensor_split([len(values) // 5])
    features = (features - features[train].mean(0)) / features[train].std(0).clamp(min=1e-6)
    features = features.clamp(-6, 6)  # Real tables have typing mistakes.
    return TensorDataset(features[train], values[train]), TensorDataset(features[test], values[test])


class Regressor(nn.Module):
    """It learns in standard deviations, and answers in the column's own unit."""

    def __init__(self, inputs, width, values):
        super().__init__()
        hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))
        self.register_buffer("mean", values.mean())
        self.register_buffer("std", values.std())

    def forward(self, features):
        return self.layers(features).squeeze(1) * self.std + self.mean


def model(train, width=128):
    features, values = train.tensors
    return Regressor(features.shape[1], width, values)


def predict(model, batch):
    return model(batch[0])


def loss(model, batch):
    return nn.functional.mse_loss(predict(model, batch), batch[1]) / model.std**2


def metrics(model, batch):
    errors = predict(model, batch) - batch[1]
    return {"mae": errors.abs().mean(), "mse": errors.square().mean()}


def summarize(means):
    return {"rmse": means["mse"] ** 0.5}
