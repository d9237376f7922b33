"""The techniques that speed up training and serving, in the order in which they are tried."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from devicebench.errors import brief, is_machine_failure, is_out_of_memory


class NotApplicable(ValueError):
    """An error for a technique that does not suit this model, optimizer or data. The message says why."""


def why_dropped(error: Exception) -> str:
    """Return what a technique's failure means to the user. A failure of the machine is raised again."""
    if is_machine_failure(error):
        raise error
    if isinstance(error, NotApplicable):
        return str(error)
    if is_out_of_memory(error):
        return "it runs out of memory"
    return f"it fails on this model ({brief(error)})"


class Chosen(Enum):
    """The rule by which the tuner chooses a technique. Each value is the manual's wording of it."""

    ALWAYS = "Wherever it works"
    """The rule for a technique that is never timed, since it holds for the whole process or only leaves work out."""
    UNLESS_SLOWER = "Unless a trial finds it slower"
    IF_FASTER = "If a trial finds it faster"
    IN_MIXED = "In `mixed`"
    AS_HELPER = "If another needs it"


class Need(Enum):
    """A condition for using a technique. Each value is the reason that is given when it is not met."""

    ONE_DEVICE = "it is not used on several devices"
    FIXED_SHAPES = "it needs batches of one shape, and these vary or hold text"
    WHOLE_BATCHES = "it is not used with micro_batches"
    NO_VALUES_KEPT_IN_PYTHON = (
        "it would freeze the random numbers that the model draws, or the values that it changes, in Python"
    )
    LOADER = "the batches need no loader"
    CONVOLUTIONS = "the model has no convolutions"


class Effect(Enum):
    """Something that a technique changes besides the speed."""

    PRECISION = auto()
    BATCHES = auto()
    """The making of batches. Such a technique belongs to the batch source, not to the step."""
    FORWARD = auto()
    """The operators of the forward pass. The new ones may meet paths that only training mode takes."""
    DROPOUT_MASKS = auto()
    MEMORY = auto()
    """The memory that is needed. It grows by an amount that shows only at the real batch size."""


@dataclass(frozen=True)
class Technique:
    """One way to go faster, with the conditions for using it."""

    name: str
    text: str
    """A description of what it does, for the report and the manual."""
    chosen: Chosen
    kinds: tuple[str, ...] = ("cpu", "cuda")
    """The kinds of device that it is for."""
    only_if_pinned_on: tuple[str, ...] = ()
    """The kinds of device on which it seldom repays a trial, so that it is used only if `plan` names it."""
    needs: tuple[Need, ...] = ()
    changes: tuple[Effect, ...] = ()
    excludes: tuple[str, ...] = ()
    """Techniques that it does not go with."""
    remark: str = ""
    """A note that a reader needs in order to understand the times of the step's phases."""


_ROWS = [
    Technique(
        "keep_memory",
        "the C allocator keeps freed memory instead of faulting it in again every step",
        Chosen.ALWAYS,
        kinds=("cpu",),
    ),
    Technique(
        "cudnn_autotune",
        "cuDNN times its algorithms and picks the fastest",
        Chosen.ALWAYS,
        kinds=("cuda",),
        needs=(Need.CONVOLUTIONS, Need.FIXED_SHAPES),
    ),
    Technique(
        "resident",
        "the training set is read once and kept, on the device if its items share their shapes",
        Chosen.ALWAYS,
        changes=(Effect.BATCHES,),
    ),
    Technique(
        "prefetch",
        "other processes make the batches ahead of the step",
        Chosen.UNLESS_SLOWER,
        needs=(Need.LOADER,),
        changes=(Effect.BATCHES,),
    ),
    Technique("fused_optimizer", "one kernel updates all parameters", Chosen.ALWAYS),
    # The precision, the graph and small_conv come before layouts, since they decide which layout wins.
    Technique("bf16", "autocast to bfloat16", Chosen.IN_MIXED, changes=(Effect.PRECISION,)),
    Technique("fp16", "autocast to float16, with loss scaling", Chosen.IN_MIXED, changes=(Effect.PRECISION,)),
    Technique(
        "cuda_graph",
        "the whole step is captured once and replayed",
        Chosen.UNLESS_SLOWER,
        kinds=("cuda",),
        needs=(Need.ONE_DEVICE, Need.FIXED_SHAPES, Need.WHOLE_BATCHES, Need.NO_VALUES_KEPT_IN_PYTHON),
        changes=(Effect.DROPOUT_MASKS,),
    ),
    Technique(
        "small_conv",
        "convolutions on images smaller than their kernel run as one product, without their padding",
        Chosen.IF_FASTER,
        kinds=("cpu",),
        needs=(Need.CONVOLUTIONS,),
        changes=(Effect.FORWARD,),
        remark="its GFLOP/s count arithmetic on padding, which it leaves out",
    ),
    Technique(
        "channels_last",
        "activations and weights are laid out with the channels innermost",
        Chosen.UNLESS_SLOWER,
        needs=(Need.CONVOLUTIONS,),
        changes=(Effect.FORWARD, Effect.DROPOUT_MASKS),
    ),
    Technique(
        "reshape_views",
        "x.view(...) runs as x.reshape(...), which channels-last needs",
        Chosen.AS_HELPER,
        changes=(Effect.FORWARD,),
    ),
    Technique(
        "pool_first",
        "max pooling runs before a ReLU that precedes it, so the ReLU sees fewer values",
        Chosen.ALWAYS,
        needs=(Need.CONVOLUTIONS,),
        changes=(Effect.FORWARD,),
    ),
    Technique(
        "fourier_conv",
        "wide convolutions on small images run as products of spectra, with less arithmetic",
        Chosen.IF_FASTER,
        kinds=("cpu",),  # cuDNN has its own.
        needs=(Need.CONVOLUTIONS, Need.FIXED_SHAPES),
        changes=(Effect.FORWARD, Effect.MEMORY),
        excludes=("bf16", "fp16"),  # It rounds several times.
        remark="its GFLOP/s count direct convolutions, some of which it does with less arithmetic",
    ),
    Technique(
        "pad_channels",
        "narrow convolutions are padded with zeros to the vector width",
        Chosen.IF_FASTER,
        needs=(Need.CONVOLUTIONS,),
        changes=(Effect.FORWARD,),
    ),
    Technique(
        "linear_as_conv",
        "large linear layers run as 1 x 1 convolutions, whose library is the faster one on AMD's CPUs",
        Chosen.IF_FASTER,
        kinds=("cpu",),
        needs=(Need.FIXED_SHAPES,),  # That library builds a kernel for each shape, which a trial would not see.
        changes=(Effect.FORWARD,),
        excludes=("bf16", "fp16"),  # In 16 bits both go to that library.
    ),
    Technique(
        "compile",
        "torch.compile generates fused kernels for the model",
        Chosen.IF_FASTER,
        only_if_pinned_on=("cpu",),  # There it compiles for minutes, and gains little or loses.
        needs=(Need.ONE_DEVICE, Need.FIXED_SHAPES, Need.NO_VALUES_KEPT_IN_PYTHON),
        changes=(Effect.DROPOUT_MASKS,),
        remark="the compiler fuses operators within each pass",
    ),
]
TECHNIQUES = {technique.name: technique for technique in _ROWS}
SERVING_TECHNIQUES = [
    TECHNIQUES["keep_memory"],
    TECHNIQUES["cudnn_autotune"],
    Technique("inference_mode", "torch.inference_mode in place of no_grad", Chosen.ALWAYS),
    TECHNIQUES["bf16"],
    replace(TECHNIQUES["fp16"], text="autocast to float16"),
    replace(TECHNIQUES["cuda_graph"], text="the forward pass is captured once and replayed", chosen=Chosen.ALWAYS),
    Technique("fold_norms", "BatchNorm is folded into the convolution before it", Chosen.IF_FASTER),
    replace(TECHNIQUES["channels_last"], chosen=Chosen.IF_FASTER),
    replace(TECHNIQUES["pool_first"], chosen=Chosen.IF_FASTER),
    TECHNIQUES["fourier_conv"],
    TECHNIQUES["compile"],
]
"""The techniques that `inference` tries, in this order, at each batch size."""


def that_change(change: Effect) -> set[str]:
    """Return the names of the training techniques that make this change."""
    return {technique.name for technique in _ROWS if change in technique.changes}


def first_to_give_way(techniques: list[str]) -> list[str]:
    """Return the techniques that a run drops next when it is out of memory.

    Those that hold memory between steps go first, one at a time, and 16-bit precision goes last.
    """
    for name in ("cuda_graph", "resident"):
        if name in techniques:
            return [name]
    precisions = that_change(Effect.PRECISION)
    others = [name for name in techniques if name not in precisions]
    if others:
        return others
    return techniques


def prefetch_workers(asked: int, threads: int) -> int:
    """Return the number of workers for `prefetch`: one for each thread up to 4, but no fewer than `baseline` has."""
    return max(asked, min(threads, 4))
