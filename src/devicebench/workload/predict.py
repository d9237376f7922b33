"""A model's answers for held-out images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from devicebench.config.experiment import Normalize, Recipe
from devicebench.devices.runtime import without_tf32
from devicebench.errors import UserError
from devicebench.fast.pixels import Pixels
from devicebench.fast.step import forward_context, layout_of
from devicebench.records import DatasetInfo

WITNESS_IMAGES = 64


def pixels_for(recipe: Recipe, data: DatasetInfo, device: torch.device) -> Pixels:
    normalize = recipe.normalize or Normalize()
    if {len(normalize.mean), len(normalize.std)} - {1, data.channels}:
        raise UserError(
            f"normalize: the images have {data.channels} channel(s). Give mean and std one value, or one for each."
        )
    return Pixels(device, normalize.mean, normalize.std)


def spread_over(count: int, wanted: int) -> np.ndarray:
    """A fixed subset that takes from every class, even where images are sorted by class."""
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(np.int64)


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    pixels: Pixels
    device: torch.device
    batch_size: int
    techniques: Iterable[str] = ()

    @torch.no_grad()
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with forward_context(self.techniques, self.device):
            return self.model(self.pixels(images.to(self.device), layout_of(self.techniques)))

    def logits(self, images: np.ndarray, subset: np.ndarray | None = None) -> torch.Tensor:
        """Each image once, in evaluation mode."""
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        index = np.arange(len(images)) if subset is None else subset
        parts = np.split(index, range(self.batch_size, len(index), self.batch_size))
        logits = torch.cat([self.forward(torch.from_numpy(images[part])).float() for part in parts]).cpu()
        for module, training in modes:
            module.training = training
        return logits

    def witness(self, images: np.ndarray) -> torch.Tensor:
        """Logits by which a checkpoint can be recognised on any device."""
        with without_tf32():
            return self.logits(images, spread_over(len(images), WITNESS_IMAGES))


def loss_and_accuracy(logits: torch.Tensor, labels: np.ndarray) -> tuple[float, float]:
    targets = torch.from_numpy(labels)
    return nn.functional.cross_entropy(logits.double(), targets).item(), (
        logits.argmax(1) == targets
    ).double().mean().item()
