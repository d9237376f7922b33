"""The batch sources and the training step of `tuned`, for use in any script. They know nothing of studies."""

from devicebench.fast.batches import Batches
from devicebench.fast.datasets import DatasetBatches
from devicebench.fast.randomness import seed_everything
from devicebench.fast.schedule import learning_rates
from devicebench.fast.source import Batch
from devicebench.fast.step import TrainStep

__all__ = ["Batch", "Batches", "DatasetBatches", "TrainStep", "learning_rates", "seed_everything"]
