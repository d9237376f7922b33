"""Importing a user's model file, which may be a whole training script."""

import importlib.util
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from devicebench.errors import UserError, brief, known_fix, suggest
from devicebench.files import digest
from devicebench.study.code import PACKAGE, import_roots, model_sources

NOT_THE_USERS = [
    PACKAGE,
    PACKAGE.parent / "scripts",
    *(Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib")),
]
GUARD = 'Move the code that loads data and trains under `if __name__ == "__main__":`.'


class StartsTraining(BaseException):
    """Not an Exception, so that the file's own `except` does not swallow it."""


def user_line(error: BaseException, model_file: Path | None) -> str:
    """Where in the user's code an error arose, as ' at file, line 3 (`code`)'."""
    roots = import_roots(model_file) if model_file else []
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        installed = "site-packages" in path.parts or any(map(path.is_relative_to, NOT_THE_USERS))
        if any(map(path.is_relative_to, roots)) and not installed:
            return f" at {path.name}, line {frame.lineno} (`{frame.line}`)"
    return ""


def unfollowed_imports(file: Path) -> list[str]:
    """The user's files that importing this one loaded, but that its fingerprint does not cover."""
    followed = {path.resolve() for path in model_sources(file)}
    loaded = {Path(name).resolve() for name in import_file(file)[1]}
    ours = [path.resolve() for path in NOT_THE_USERS]
    return sorted(
        path.name
        for path in loaded - followed
        if "site-packages" not in path.parts and not any(map(path.is_relative_to, ours))
    )


def find_in_file(file: Path, name: str) -> Any:
    module, _ = import_file(file)
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise UserError(f"{file} has no class or function '{name}'. {suggest(name, defined) if defined else ''}")
    return getattr(module, name)


@cache
def import_file(file: Path) -> tuple[ModuleType, list[str]]:
    """The module, and the source files that came in with it."""
    before = set(sys.modules)
    beside, *above = map(str, import_roots(file))
    sys.path[:] = [beside, *sys.path, *above]
    # As a member of a package over its folder, so that `from .layers import ...` works too.
    package = ModuleType(f"user_model_{digest(file)}")
    package.__path__ = [str(file.parent)]
    spec = importlib.util.spec_from_file_location(f"{package.__name__}.{file.stem.replace('.', '_')}", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules |= {package.__name__: package, spec.name: module}
    stop = mock.Mock(side_effect=StartsTraining)
    try:
        with (
            # What the file draws or seeds on import must not change the run's initial weights.
            torch.random.fork_rng(devices=[]),
            mock.patch.object(sys, "argv", [str(file)]),
            # Bytecode is trusted by time and size, which an edit within a second can leave unchanged.
            mock.patch.object(sys, "dont_write_bytecode", True),
            mock.patch.object(torch.autograd, "backward", stop),
            mock.patch.object(torch.utils.data.DataLoader, "__iter__", stop),
        ):
            spec.loader.exec_module(module)
    except StartsTraining as error:
        raise UserError(f"{file} starts training when it is imported{user_line(error, file)}. {GUARD}") from None
    except SystemExit as error:
        raise UserError(f"{file} exits when it is imported{user_line(error, file)}. {GUARD}") from None
    except ImportError as error:
        fix = known_fix(error) or "Mend the import, or install a version of the package that has it."
        raise UserError(
            f"{file} cannot be imported: {error}{user_line(error, file)}. A file of your own belongs beside it. {fix}"
        ) from None
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}. Mend that line.") from None
    except Exception as error:
        fix = known_fix(error) or GUARD
        raise UserError(f"{file} fails on import{user_line(error, file)}: {brief(error)}. {fix}") from None
    specs = [getattr(sys.modules[name], "__spec__", None) for name in set(sys.modules) - before]
    return module, [each.origin for each in specs if each and each.has_location and each.origin]
