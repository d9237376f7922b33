"""The records that stages write and later stages read."""

from devicebench.records.base import FORMAT_VERSION, Manifest, Record, Stored
from devicebench.records.findings import DatasetInfo, ModelCheck, Plan
from devicebench.records.inference import Inference, Latencies
from devicebench.records.measurement import Measurement, Sample, Training
from devicebench.records.probe import Probe, SweepPoint
from devicebench.records.results import CellResults, DeviceResults, ExperimentResults, Results, Target
from devicebench.records.runs import (
    Difference,
    Epoch,
    Evaluation,
    Failure,
    Hardware,
    Noise,
    Score,
    Scored,
    Timing,
    Timings,
)
from devicebench.records.sweep import BatchTrial, Sweep
