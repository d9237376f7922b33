"""Reading checkpoints as people save them, and writing ours."""

import argparse
import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from devicebench.errors import UserError, brief
from devicebench.files import write_whole
from devicebench.models.adapt import OUTPUT_LAYERS, add_note

NESTING_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "network",
    "weights",
    "module",
)
WRAPPERS = ("module.", "_orig_mod.")
# Harmless things that often lie beside the weights: a script's arguments, and a best score.
_SCALAR = np.float64(0).__reduce__()[0]
HARMLESS: list[Any] = [
    *(argparse.Namespace, np.dtype, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")),
    *(type(np.dtype(name)) for name in ("float64", "float32", "int64")),
]


def plain_weights(model: nn.Module) -> dict[str, Any]:
    return {
        key: value.detach().to("cpu", copy=True).clone(memory_format=torch.contiguous_format)
        if isinstance(value, torch.Tensor)
        else value
        for key, value in model.state_dict().items()
    }


def save_whole(content: object, path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_whole(path, buffer.getvalue())


def load_weights(model: nn.Module, path: Path, *, new_last_layer: bool = False) -> None:
    """With `new_last_layer`, a last layer of another size keeps the model's fresh weights, and a note says so."""
    expected = model.state_dict()
    found = _without_wrappers(_state_dict(path), expected)
    found = _with_tied_weights(found, model)
    if new_last_layer:
        for name in _resized_last_layers(model, found):
            before, after = len(found[f"{name}weight"]), len(expected[f"{name}weight"])
            found |= {key: expected[key] for key in (f"{name}weight", f"{name}bias") if key in expected}
            layer = f"The last layer, {name[:-1]}," if name else "The last layer"
            add_note(model, f"{layer} has {before} outputs in {path.name}, and was replaced by a new one with {after}.")
    problems = [f"missing from the file: {key}" for key in expected if key not in found and not _is_counter(key)]
    problems += [f"not in the model: {key}" for key in found if key not in expected]
    problems += [
        f"{key}: {tuple(found[key].shape)} in the file, {tuple(value.shape)} in the model"
        for key, value in expected.items()
        if isinstance(found.get(key), torch.Tensor) and found[key].shape != value.shape
    ]
    if problems:
        fix = "Use the model, model_args and classes that it was saved with."
        raise UserError("\n".join([f"{path} does not fit the model. {fix}", *problems]))
    expected.update(found)  # In place, since some layers read their version from its _metadata.
    model.load_state_dict(expected)


def _resized_last_layers(model: nn.Module, found: dict[str, Any]) -> list[str]:
    """As prefixes of keys. Had an inner layer other outputs, the next would have other inputs, and not fit."""
    return [
        prefix
        for name, layer in model.named_modules()
        if isinstance(layer, OUTPUT_LAYERS)
        and isinstance(saved := found.get((prefix := f"{name}.".lstrip(".")) + "weight"), torch.Tensor)
        and saved.shape[1:] == layer.weight.shape[1:]
        and saved.shape != layer.weight.shape
    ]


def _with_tied_weights(found: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """safetensors stores a parameter that has several names under one of them."""
    named = dict(model.named_parameters(remove_duplicate=False))
    saved = {id(parameter): found[key] for key, parameter in named.items() if key in found}
    return {key: saved[id(parameter)] for key, parameter in named.items() if id(parameter) in saved} | found


def _is_counter(key: str) -> bool:
    """Old checkpoints lack BatchNorm's step counter, and PyTorch itself forgives that."""
    return key.endswith("num_batches_tracked")


def _state_dict(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is not a whole safetensors file ({error}). Save or download it again.") from None
    try:
        with torch.serialization.safe_globals(HARMLESS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        objects = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if not objects:
            raise UserError(
                f"{path} is not a checkpoint that PyTorch can read ({brief(error)}). "
                "Save it with torch.save(model.state_dict(), path)."
            ) from None
        raise UserError(
            f"{path} holds a pickled model or other Python objects ({objects[1]}). Loading those can run any "
            "code, so we do not. If you trust the file, convert it where its classes can be imported:\n"
            f"saved = torch.load({str(path)!r}, map_location='cpu', weights_only=False)\n"
            "torch.save(saved.state_dict(), 'weights.pt')  # or, for a dictionary, the entry with the weights"
        ) from None
    while isinstance(content, Mapping):
        nested = [key for key in NESTING_KEYS if isinstance(content.get(key), Mapping)]
        if not nested:  # Under a key of the user's own, if only one entry holds nothing but tensors.
            nested = [key for key, value in content.items() if _holds_tensors(value)]
            nested = nested if len(nested) == 1 else []
        if not nested:
            break
        content = content[nested[0]]
    if not isinstance(content, Mapping) or not any(isinstance(value, torch.Tensor) for value in content.values()):
        holds = f"the keys {', '.join(map(str, content))}" if isinstance(content, Mapping) else type(content).__name__
        raise UserError(f"{path} holds {holds}, but no state_dict. Save it with torch.save(model.state_dict(), path).")
    return dict(content)


def _holds_tensors(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(torch.is_tensor, value.values()))


def _without_wrappers(found: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Strip what DataParallel, DDP and torch.compile add, unless the model's own names start that way."""
    while not found.keys() & expected.keys():
        prefix = next((prefix for prefix in WRAPPERS if all(key.startswith(prefix) for key in found)), None)
        if prefix is None:
            break
        found = {key.removeprefix(prefix): value for key, value in found.items()}
    return {key if key in expected else key.replace("_orig_mod.", ""): value for key, value in found.items()}
