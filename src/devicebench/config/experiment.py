"""The keys of one experiment."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator, model_validator

from devicebench.config import spellings
from devicebench.config.base import Amount, Count, Fraction, Name, PositiveAmount, PositiveCount, Section
from devicebench.config.spellings import choice, distinct, listed, words
from devicebench.errors import suggest
from devicebench.techniques import TECHNIQUES

BUILT_IN_MODELS = ("lenet5", "tudui", "cifar-cnn", "resnet9")
MODES = ("baseline", "tuned", "mixed")
Mode = Annotated[Literal["baseline", "tuned", "mixed"], BeforeValidator(choice(*MODES))]
Modes = Annotated[list[Mode], Field(min_length=1), BeforeValidator(words), AfterValidator(distinct)]
Technique = Annotated[str, BeforeValidator(choice(*TECHNIQUES))]

OPTIMIZER_CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
"""Their names in torch.optim."""
OPTIMIZER_KEYS = {
    "sgd": {"lr", "weight_decay", "momentum", "nesterov"},
    "adam": {"lr", "weight_decay", "betas", "eps", "amsgrad"},
    "adamw": {"lr", "weight_decay", "betas", "eps", "amsgrad"},
}
SCHEDULE_KEYS = {
    "constant": set(),
    "cosine": {"eta_min"},
    "one-cycle": {"pct_start", "div_factor", "final_div_factor"},
    "step": {"step_size", "gamma"},
}


class Named(Section):
    """A choice by name, with PyTorch's arguments for it. Those left out keep PyTorch's defaults."""

    name: str

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name"}, exclude_none=True)

    def refuse_others(self, keys: set[str]) -> None:
        if foreign := sorted(set(self.options) - keys):
            takes = ", ".join(sorted(keys)) or "no arguments"
            raise ValueError(f"{self.name} has no '{foreign[0]}'; it takes {takes}. Remove it or change name.")


class Optimizer(Named):
    name: Annotated[Literal["sgd", "adam", "adamw"], BeforeValidator(choice(*OPTIMIZER_KEYS))] = "adam"
    lr: PositiveAmount = 1e-3
    weight_decay: Amount | None = None
    momentum: Fraction | None = None
    nesterov: bool | None = None
    betas: tuple[Fraction, Fraction] | None = None
    eps: PositiveAmount | None = None
    amsgrad: bool | None = None

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.refuse_others(OPTIMIZER_KEYS[self.name])
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum. Add momentum: 0.9.")
        return self


class Schedule(Named):
    name: Annotated[Literal["constant", "cosine", "one-cycle", "step"], BeforeValidator(choice(*SCHEDULE_KEYS))] = (
        "constant"
    )
    eta_min: Amount | None = None
    pct_start: Annotated[float, Field(gt=0, lt=1)] | None = None
    div_factor: PositiveAmount | None = None
    final_div_factor: PositiveAmount | None = None
    step_size: PositiveCount | None = None
    """Epochs between decays. By default a third of the run."""
    gamma: PositiveAmount | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {} if spellings.folded(value) == "none" else super().expand(value)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.refuse_others(SCHEDULE_KEYS[self.name])
        return self


class Normalize(Section):
    mean: Annotated[list[float], Field(min_length=1), BeforeValidator(words)] = [0.0]
    std: Annotated[list[PositiveAmount], Field(min_length=1), BeforeValidator(words)] = [1.0]


class Augment(Section):
    crop: Count = 0
    """Pad by this many black pixels, then crop back to size at a random place."""
    flip: bool = False
    """Mirror half of the images, left to right."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            usual = {"crop": 4, "flip": True}
            return {key: usual[key] for key in map(choice(*usual), words(value))}
        return {**value, "crop": 4 * value["crop"]} if _is_switch(value, "crop") else value


def _is_switch(value: Any, key: str) -> bool:
    return isinstance(value, dict) and isinstance(value.get(key), bool)


class Recipe(Section):
    """All that decides what is learned, but for the data and the seed."""

    model: str
    """A built-in model, torchvision:NAME or file.py:Name."""
    model_args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    """A checkpoint to start from."""
    epochs: Count = 10
    batch_size: PositiveCount = 128
    """Always the global batch."""
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    label_smoothing: Fraction = 0.0
    normalize: Normalize | None = None
    augment: Augment = Augment()

    @field_validator("model_args")
    @classmethod
    def _words_for_values(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """To YAML 1.2 these are text, which a constructor would take as true."""
        meant = {"yes": True, "on": True, "no": False, "off": False, "None": None}
        return {key: meant.get(value, value) if isinstance(value, str) else value for key, value in arguments.items()}

    @field_validator("model")
    @classmethod
    def _model_form(cls, text: str) -> str:
        text = text.strip()
        source, _, name = text.rpartition(":")
        if source.lower() == "torchvision" and name.strip():
            return f"torchvision:{name.strip().lower()}"
        if source.endswith(".py") and name.strip().isidentifier():
            return f"{source}:{name.strip()}"
        if built_in := spellings.known_spelling(text, BUILT_IN_MODELS):
            return built_in
        if text.endswith(".py"):
            raise ValueError(f"name the class or function too, as in '{text}:Net'.")
        raise ValueError(
            f"'{text}' is not a built-in model. {suggest(text, BUILT_IN_MODELS)} "
            "Other models are written torchvision:NAME or file.py:Name."
        )

    @property
    def model_file(self) -> str | None:
        source = self.model.rpartition(":")[0]
        return source if source.endswith(".py") else None


class Experiment(Recipe):
    name: Name = "unnamed"
    """By default the model's name and the dataset's."""
    dataset: str
    target_accuracy: Annotated[float, Field(gt=0, le=1), BeforeValidator(spellings.share)] | None = None
    devices: Annotated[list[str], Field(min_length=1), BeforeValidator(words)] | None = None
    """A subset of the study's devices."""
    modes: Modes | None = None
    """Replaces the study's modes."""
    workers: Count = 0
    """Worker processes of the baseline's DataLoader."""
    checkpoints: Annotated[Literal["last", "all"], BeforeValidator(choice("last", "all"))] = "last"
    """Which epochs' weights to keep."""
    plan: Annotated[list[Technique], BeforeValidator(words), AfterValidator(sorted)] | None = None
    """Techniques to use in place of those that trials would choose."""
    tune_budget: Annotated[float, Field(ge=0), BeforeValidator(spellings.duration)] = 120.0
    """The longest that a cell's trials may take."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, dict) and "name" not in value and {"model", "dataset"} <= set(value):
            source, _, model = str(value["model"]).rpartition(":")
            stem = PurePath(source).stem if source.endswith(".py") else ""
            parts = [stem if stem.lower() != model.lower() else "", model, str(value["dataset"])]
            return {**value, "name": spellings.path_safe("-".join(filter(None, parts)).lower())}
        return value


Experiments = Annotated[list[Experiment], Field(min_length=1), BeforeValidator(listed)]
