"""A cell's saved checkpoints, scored on one device and compared with the CPU."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

from devicebench.devices.runtime import open_device, without_tf32
from devicebench.devices.team import Team
from devicebench.errors import UserError
from devicebench.evaluate.inference import measure_inference
from devicebench.fast.step import lay_out
from devicebench.models.weights import load_weights
from devicebench.records import Difference, Evaluation, Run, Score
from devicebench.study.layout import RUN_RECORD, WEIGHTS, WITNESS
from devicebench.study.model import Cell, Study
from devicebench.workload.predict import Predictor, loss_and_accuracy, spread_over
from devicebench.workload.workload import Workload

PARITY_FLOPS = 5e11
"""What the CPU may spend per checkpoint on a comparison. Larger models are compared on a fixed subset."""
LEAST_PARITY_IMAGES = 32
PARITY_TOLERANCE = 1e-3
"""Of the largest logit, or of 1 if that is more. fp32 rounding stays orders of magnitude below."""


def evaluate(study: Study, cell: Cell, scorer: str) -> None:
    device = study.devices[scorer].settings.model_copy(update={"count": 1})
    work = Workload.of(study, cell.experiment, Team(open_device(device)))
    evaluation = Evaluation(scorer=scorer, scores=[])
    for folder in study.runs(cell):
        score, as_trained = score_run(work, folder, own_device=scorer == cell.device)
        evaluation.scores.append(score)
    if scorer == cell.device:
        measured = measure_inference(as_trained, work.data.test.images)
        evaluation.latency_seconds, evaluation.inference_items_per_second = measured
    evaluation.write(study.evaluations(cell)[scorer])
    accuracies = [f"{score.test_accuracy:.2%}" for score in evaluation.scores if score.test_accuracy is not None]
    print(f"{cell.name} scored on {scorer}: {', '.join(accuracies) or 'no accuracy, as training was stopped'}")


def score_run(work: Workload, folder: Path, *, own_device: bool) -> tuple[Score, Predictor]:
    run, test = Run.read(folder / RUN_RECORD), work.data.test
    on_gpu = work.device.type != "cpu"

    def loaded() -> nn.Module:
        model = work.model(run.seed)
        load_weights(model, folder / WEIGHTS)
        return model.eval()

    wanted = int(PARITY_FLOPS / max(1.0, work.check.forward_flops_per_item))
    subset = spread_over(len(test.labels), max(LEAST_PARITY_IMAGES, wanted))
    plain = work.predictor(loaded().to(work.device))
    with without_tf32():
        logits = plain.logits(test.images) if run.status == "ok" else None
        here = plain.logits(test.images, subset) if logits is None else logits[subset]
    if not (here if logits is None else logits).isfinite().all():
        raise UserError(f"repeat {run.repeat} gives NaN or infinite outputs. Lower the lr, or check the weights.")
    on_cpu = work.predictor(loaded()).logits(test.images, subset) if on_gpu else here

    techniques = run.plan.techniques if run.plan and own_device else []
    as_trained = work.predictor(loaded().to(work.device), techniques, half=True)
    lay_out(as_trained.model, techniques)
    trained = as_trained.logits(test.images, subset) if on_gpu or techniques else here
    score = Score(
        repeat=run.repeat,
        against_trainer=difference(
            plain.witness(test.images), torch.from_numpy(np.load(folder / WITNESS)), judged=True
        ),
        strict=difference(here, on_cpu, judged=True) if on_gpu else None,
        as_trained=difference(trained, on_cpu, judged=False),
    )
    if logits is not None:
        score.test_loss, score.test_accuracy = loss_and_accuracy(logits, test.labels)
        pairs = Counter(zip(test.labels.tolist(), logits.argmax(1).tolist(), strict=True))
        score.confusion = sorted((true, predicted, count) for (true, predicted), count in pairs.items())
    return score, as_trained


def difference(logits: torch.Tensor, reference: torch.Tensor, *, judged: bool) -> Difference:
    return Difference(
        images=len(logits),
        largest=float((logits - reference).abs().max()),
        changed_predictions=int((logits.argmax(1) != reference.argmax(1)).sum()),
        tolerance=PARITY_TOLERANCE * max(1.0, float(reference.abs().max())) if judged else None,
    )
