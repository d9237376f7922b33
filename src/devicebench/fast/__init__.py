"""The batch source and the training step of `tuned`, for use in any script. They know nothing of studies."""

from devicebench.fast.batches import Batch, Batches
from devicebench.fast.schedule import learning_rates
from devicebench.fast.step import TrainStep

__all__ = ["Batch", "Batches", "TrainStep", "learning_rates"]
