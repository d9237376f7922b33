"""Digests of source code, ours and the user's, and the copy of ours that jobs run."""

import ast
import compileall
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from devicebench.errors import UserError
from devicebench.files import digest, whole_folder

File = TypeVar("File", str, Path)

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parents[1]
PIPELINE = PACKAGE / "_pipeline" if (PACKAGE / "_pipeline").is_dir() else CHECKOUT
"""The folder with the Snakefile: inside the package when that was installed from a wheel."""

OUR_IMPORT = re.compile(r"^\s*from (devicebench[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def our_files() -> dict[str, Path]:
    """What jobs need, by its place in the copy."""
    library = [path for pattern in ("*.py", "*.j2", "*.css") for path in PACKAGE.rglob(pattern)]
    files = {f"devicebench/{path.relative_to(PACKAGE)}": path for path in library}
    for folder, pattern in [("scripts", "*.py"), ("containers", "*.*")]:
        files |= {f"{folder}/{path.name}": path for path in (PIPELINE / folder).glob(pattern)}
    return {name: path for name, path in sorted(files.items()) if "/_pipeline/" not in name and "/." not in name}


def stage_digests() -> dict[str, str]:
    """By stage, a digest of its script and of all that the script imports; and under 'all', of everything."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in our_files().items()}
    digests = {name: digest(text) for name, text in texts.items()}
    imports = {name: _our_imports(text) & texts.keys() for name, text in texts.items()}
    found = {"all": digest(digests)}
    for script in (name for name in texts if name.startswith("scripts/")):
        found[Path(script).stem] = digest({name: digests[name] for name in reachable(script, imports.__getitem__)})
    return found


def _our_imports(source: str) -> set[str]:
    """The files that its imports may stand for. Parsing our whole library would slow every dry run."""
    files = set()
    for module, names in OUR_IMPORT.findall(source):
        folder = module.replace(".", "/")
        files |= {
            f"{folder}.py",
            f"{folder}/__init__.py",
            *(f"{folder}/{name}.py" for name in re.findall(r"\w+", names)),
        }
    return files


def reachable(start: File, imports_of: Callable[[File], Iterable[File]]) -> set[File]:
    found, waiting = {start}, [start]
    while waiting:
        fresh = set(imports_of(waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found


def copy_code(target: Path) -> None:
    """Jobs run a copy: edits cannot reach queued jobs, and a container sees none of the host's packages."""
    with whole_folder(target) as draft:
        if draft is None:
            return
        for name, path in our_files().items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        # Once, or every job would where Python is told not to write bytecode, as many clusters do.
        compileall.compile_dir(draft / "devicebench", quiet=2)


def import_roots(model_file: Path) -> list[Path]:
    """Where a model file's imports are looked for: beside it, and above its package."""
    top = model_file.parent
    while (top / "__init__.py").exists() and top != top.parent:
        top = top.parent
    return list(dict.fromkeys([model_file.parent, top, model_file.parent.parent]))


def model_sources(model_file: Path) -> set[Path]:
    """The file, and the user's files that it imports, directly or not."""
    if not model_file.is_file():
        raise UserError(f"the file {model_file} does not exist. Relative paths start at {Path.cwd()}.")
    roots = import_roots(model_file)
    return reachable(model_file, lambda file: _imported_files(file, roots))


def model_source_digest(model_file: Path) -> str:
    # Git gives Windows other line ends, and that is no other model.
    return digest(sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in model_sources(model_file)))


def imported_packages(model_file: Path) -> set[str]:
    """The top-level names that the user's files import, also inside functions, but for those files themselves."""
    sources, names = model_sources(model_file), set()
    for node in (node for file in sources for node in ast.walk(_parsed(file))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    own = {file.stem for file in sources - {model_file}}
    own |= {file.parent.name for file in sources if file.stem == "__init__"}
    # A folder without __init__.py is the user's only where one of its files is imported.
    in_folders = {f"{file.parent.name}.{file.stem}" for file in sources}
    return {name.partition(".")[0] for name in names if ".".join(name.split(".")[:2]) not in in_folders} - own


def _parsed(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return ast.parse("")  # The check stage reports it, with its line.


def _imported_files(file: Path, roots: list[Path]) -> list[Path]:
    tree = _parsed(file)
    for call in ast.walk(tree):  # Folders that the file itself puts on the path, as far as it spells them out.
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("sys.path.append", "sys.path.insert"):
            words = [part.value for part in ast.walk(call) if isinstance(part, ast.Constant)]
            names = [word for word in words if isinstance(word, str)]
            roots += [(base / name).resolve() for name in names for base in (Path.cwd(), file.parent)]
    modules: list[tuple[Path, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [(root, alias.name) for root in roots for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            bases = file.parents[node.level - 1 : node.level] if node.level else roots
            modules += [(base, f"{node.module or ''}.{alias.name}") for base in bases for alias in node.names]
    files = []
    for folder, module in modules:
        files.append(folder / "__init__.py")
        for part in filter(None, module.split(".")):
            files += [folder / f"{part}.py", folder / part / "__init__.py"]
            folder = folder / part
    return [path for path in files if path.is_file()]
