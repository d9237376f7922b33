"""The keys that ask for measurements at other batch sizes: `sweep` and `inference`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from devicebench.config import spellings
from devicebench.config.base import PositiveCount, Section

BatchSizes = Annotated[
    list[PositiveCount],
    Field(min_length=1),
    BeforeValidator(spellings.words),
    AfterValidator(lambda sizes: sorted(set(sizes))),
]


def _sweep(value: Any) -> Any:
    if spellings.folded(value) == "auto" or spellings.is_on(value):
        return "auto"
    try:
        return TypeAdapter(BatchSizes).validate_python(value)
    except ValidationError:
        raise ValueError(f"'{value}' is no sweep. Write auto, or a list of batch sizes, as in [32, 128].") from None


SweepSizes = Annotated[Literal["auto"] | list[int], BeforeValidator(_sweep)]


class Serving(Section):
    batch_sizes: BatchSizes = [1, 32]
    """The rows in a request. Each size is measured on its own."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if spellings.is_on(value):
            return {}
        return value if isinstance(value, dict | cls) else {"batch_sizes": value}
