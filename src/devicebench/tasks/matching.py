"""The search for a model's weights in a checkpoint, under whatever keys and wrappers they were saved.

A checkpoint may hold several sets of weights. Each is known by the prefix that its keys share, such as 'model.'.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from devicebench.errors import UserError, suggest
from devicebench.tasks.checkpoint import Checkpoint

WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
"""The parts that DataParallel, torch.compile, FSDP and activation checkpointing add to a key."""
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
"""The keys under which people save weights. Among sets that fit equally well, the earliest of these wins."""

Entries = Mapping[str, Any]
"""A checkpoint's values, by their dotted keys."""
Names = Mapping[str, str]
"""The model's own name for each of its tensors, by the name to look for in a checkpoint."""


class Match(NamedTuple):
    """The set of weights that was chosen from a checkpoint, and what else the file holds."""

    key: str
    """The key under which the set lies in the file. It is empty for the top."""
    weights: dict[str, Any]
    """The entries under that key, by the model's names where it has them."""
    alternatives: list[str]
    """The keys of the other whole sets."""
    unused: list[str]
    """The keys of other entries with tensors."""


def match_weights(checkpoint: Checkpoint, model: nn.Module, wanted: str | None) -> Match:
    """Return the checkpoint's set of weights that fits the model best, or the one under the key `wanted`."""
    expected = model.state_dict()
    entries, names = _without_wrappers(checkpoint.entries, expected)
    sets, names = _find_sets(entries, names)
    if not sets:  # The likeliest place is taken, so that loading can say what does not fit.
        checkpoint.require_weights()
        sets = {_usual_prefix(entries): {}}

    ranked = sorted(sets, key=lambda prefix: _rank(prefix, sets[prefix], expected))
    best_parameters = dict(model.named_parameters()).keys() & sets[ranked[0]].keys()
    whole = [prefix for prefix in ranked if best_parameters <= sets[prefix].keys()]
    taken = ranked[0]
    if wanted is not None:
        taken = _wanted_prefix(wanted, ranked, whole, checkpoint)
    others = [prefix for prefix in whole if prefix != taken]
    return Match(
        key=taken.removesuffix("."),
        weights=_weights_under(taken, others, entries, names),
        alternatives=[prefix.removesuffix(".") for prefix in others],
        unused=_unused_keys(taken, others, entries),
    )


def _without_wrappers(entries: Entries, expected: Mapping[str, Any]) -> tuple[Entries, Names]:
    """Return the checkpoint's entries and the model's names, both with wrappers' parts taken out of the keys."""
    names = {WRAPPERS.sub("", name): name for name in expected}
    if len(names) != len(expected):  # The model's own layers are told apart by such parts, so they must stay.
        return entries, {name: name for name in expected}
    return {WRAPPERS.sub("", key): value for key, value in entries.items()}, names


def _find_sets(entries: Entries, names: Names) -> tuple[dict[str, dict[str, Any]], Names]:
    """Return the checkpoint's sets of weights by their prefixes, and the names by which they were found.

    The model may wrap the one that was saved. So while nothing is found, the first part of its names is dropped.
    """
    sets = _sets_by_prefix(entries, names)
    while not sets and _could_wrap_a_model(names):
        names = {key.partition(".")[2]: name for key, name in names.items()}
        sets = _sets_by_prefix(entries, names)
    return sets, names


def _sets_by_prefix(entries: Entries, names: Names) -> dict[str, dict[str, Any]]:
    """Group the entries whose keys end in one of the model's names, by what stands before that name."""
    sets: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        after_dots = [dot.end() for dot in re.finditer(r"\.", key)]
        for start in [0, *after_dots]:
            prefix, rest = key[:start], key[start:]
            if rest in names:
                sets[prefix][names[rest]] = value
    return sets


def _could_wrap_a_model(names: Names) -> bool:
    """Return whether all of the model's tensors lie in one child, which has layers of its own."""
    children = {key.partition(".")[0] for key in names}
    return len(children) == 1 and any(key.count(".") >= 2 for key in names)


def _usual_prefix(entries: Entries) -> str:
    """Return the prefix of the first of `USUAL_KEYS` that the checkpoint has, or that of its top."""
    for usual in USUAL_KEYS:
        for key in entries:
            if key.startswith(f"{usual}."):
                return f"{usual}."
    return ""


def _rank(prefix: str, weights: Mapping[str, Any], expected: Mapping[str, Any]) -> tuple[int, int, int, bool]:
    """Return a key that sorts the best set first: most right shapes, most names, a usual key, and no average."""
    right_shapes = 0
    for name, value in weights.items():
        if getattr(value, "shape", None) == getattr(expected[name], "shape", None):
            right_shapes += 1
    top_key = prefix.partition(".")[0]
    place_among_usual = len(USUAL_KEYS)
    if top_key in USUAL_KEYS:
        place_among_usual = USUAL_KEYS.index(top_key)
    is_average = "ema" in prefix.lower()
    return -right_shapes, -len(weights), place_among_usual, is_average


def _wanted_prefix(wanted: str, ranked: list[str], whole: list[str], checkpoint: Checkpoint) -> str:
    """Return the best prefix that is or contains the user's `weights_key`, or raise with the keys to choose from."""
    wanted_prefix = WRAPPERS.sub("", wanted.removesuffix(".") + ".").removeprefix(".")
    for prefix in ranked:
        if prefix == wanted_prefix:
            return prefix
        if wanted_prefix and f".{wanted_prefix}" in f".{prefix}":
            return prefix
    keys = [prefix.removesuffix(".") for prefix in whole if prefix]
    fix = "It holds one set, so remove weights_key."
    if keys:
        fix = suggest(wanted, keys)
    raise UserError(f"weights_key: {checkpoint.path.name} has no weights for this model under '{wanted}'. {fix}")


def _weights_under(taken: str, others: list[str], entries: Entries, names: Names) -> dict[str, Any]:
    """Return the entries under the prefix `taken`, by the model's names, without those of the other sets."""
    # An average of the weights is often kept inside the set that it averages.
    inner_sets = tuple(prefix for prefix in others if prefix.startswith(taken))
    weights = {}
    for key, value in entries.items():
        if key.startswith(taken) and not key.startswith(inner_sets):
            name = key.removeprefix(taken)
            weights[names.get(name, name)] = value
    return weights


def _unused_keys(taken: str, others: list[str], entries: Entries) -> list[str]:
    """Return, each once, the branches of the checkpoint that hold tensors but none of the sets."""
    branches = []
    for key, value in entries.items():
        if torch.is_tensor(value) and not key.startswith((taken, *others)):
            branches.append(_branch(key, taken))
    return list(dict.fromkeys(branches))


def _branch(key: str, prefix: str) -> str:
    """Return the start of a key, up to and with the first part in which it differs from the prefix."""
    parts = key.split(".")
    for index, (part, prefix_part) in enumerate(zip(parts, prefix.split("."), strict=False)):
        if part != prefix_part:
            return ".".join(parts[: index + 1])
    return parts[0]
