"""An experiment's model, batches and step on one device: what tuning, training and evaluation all build."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import nn

from devicebench.config.experiment import Experiment, Normalize
from devicebench.config.optimizer import OPTIMIZERS
from devicebench.data.prepared import Prepared, open_prepared
from devicebench.devices.team import Team
from devicebench.errors import UserError
from devicebench.fast import Batches, TrainStep
from devicebench.fast.batches import BatchSource
from devicebench.fast.order import Order
from devicebench.fast.step import HALF_TYPES
from devicebench.models.build import build_model, refuse_batches_of_one
from devicebench.records import ModelCheck
from devicebench.study.model import Study
from devicebench.study.recipe import job_settings
from devicebench.train.startup import optimizer_class
from devicebench.workload.loader import LoaderBatches
from devicebench.workload.predict import Predictor, pixels_for


@dataclass(frozen=True)
class Workload:
    experiment: Experiment
    data: Prepared
    check: ModelCheck
    team: Team

    @classmethod
    def of(cls, study: Study, name: str, team: Team) -> Self:
        experiment, check = job_settings(study, name), ModelCheck.read(study.check(name))
        if check.cuda_problem and team.opened.gpu_indices:
            raise UserError(check.cuda_problem)
        data = open_prepared(study.prepared_entry(experiment.dataset))
        refuse_batches_of_one(experiment, data.info, check, max(team.ranks, len(team.opened.gpu_indices)))
        return cls(experiment, data, check, team)

    @property
    def device(self) -> torch.device:
        return self.team.opened.device

    def model(self, seed: int) -> nn.Module:
        return build_model(self.experiment, self.data.info, seed)

    def batches(self, seed: int, techniques: Sequence[str] | None) -> BatchSource:
        """Without techniques, those of `baseline`."""
        recipe, split = self.experiment, self.data.train
        shared = {
            "seed": seed,
            **recipe.augment.model_dump(),
            "rank": self.team.rank,
            "ranks": self.team.ranks,
        }
        if techniques is None:
            order = Order(len(split.labels), recipe.batch_size, **shared)
            return LoaderBatches(split, order, self.device, recipe.normalize, recipe.workers)
        shared |= (recipe.normalize or Normalize()).model_dump()
        resident = "resident" in techniques
        return Batches(split.images, split.labels, recipe.batch_size, device=self.device, resident=resident, **shared)

    def step(self, model: nn.Module, batches: BatchSource, techniques: Sequence[str]) -> TrainStep:
        wrap = partial(self.team.wrap, has_unused_parameters=self.check.has_unused_parameters)
        return TrainStep(
            model,
            batches,
            optimizer_class(OPTIMIZERS[self.experiment.optimizer.name].class_name),
            self.experiment.optimizer.options,
            techniques=techniques,
            label_smoothing=self.experiment.label_smoothing,
            wrap=wrap if self.team.parallel else None,
        )

    def predictor(self, model: nn.Module, techniques: Sequence[str] = (), *, half: bool = False) -> Predictor:
        """On the model's device, in fp32 unless `half`."""
        device = next(model.parameters()).device
        used = [name for name in techniques if half or name not in HALF_TYPES]
        pixels = pixels_for(self.experiment, self.data.info, device)
        return Predictor(model, pixels, device, self.experiment.batch_size, used)
