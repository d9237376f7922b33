"""The `devicebench` command, for people who installed the package and have no clone."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from devicebench.config.load import TextKeeper, read_yaml
from devicebench.errors import UserError, error_text
from devicebench.files import digest, encoding_of, is_writable, write_whole
from devicebench.pipeline.internals import run_snakemake
from devicebench.pipeline.one_command import pipeline_arguments
from devicebench.pipeline.stage import explain
from devicebench.study.code import PIPELINE


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        if arguments[:1] == ["run"]:  # Before argparse, which would claim --help.
            run(arguments[1:])
        if arguments[:1] == ["time"]:
            # A new program takes the script's words, which may hold a secret, out of the list of processes.
            program = [sys.executable, "-P", "-m", "devicebench.cli", "run"]
            os.execv(sys.executable, [*program, *pipeline_arguments(arguments[1:])])
        parsed = _parser().parse_args(arguments)
        if parsed.command == "init":
            return init(parsed.folder)
        if parsed.command == "snakefile":
            print(PIPELINE / "Snakefile")
            return 0
        if parsed.command == "doctor":
            from devicebench.pipeline.doctor import doctor

            return doctor()
        from devicebench.results.compare import compare

        return compare(
            parsed.folders, parsed.output, parsed.reference, parsed.price, parsed.fail_slower, parsed.fail_worse
        )
    except (UserError, OSError) as error:
        print(error_text(explain(error)), file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="devicebench", description="Compare devices by training on each.")
    commands = parser.add_subparsers(dest="command", required=True)
    starter = commands.add_parser("init", help="write a study file and cluster profiles to edit")
    starter.add_argument("folder", type=Path, nargs="?", default=Path())
    commands.add_parser("time", help="measure a training script, as in: devicebench time -- python train.py")
    commands.add_parser("run", help="run the pipeline; all arguments go to Snakemake")
    commands.add_parser("doctor", help="show what this machine offers, and what is in the way")
    commands.add_parser("snakefile", help="print the Snakefile's path, for a `module` in your own workflow")
    merger = commands.add_parser("compare", help="merge result folders into one report")
    merger.add_argument("folders", type=Path, nargs="+", metavar="RESULTS")
    merger.add_argument("-o", "--output", type=Path, default=Path("comparison"), help="default: comparison")
    merger.add_argument(
        "--reference", metavar="FOLDER/DEVICE[/MODE]", help="default: the first device in its first mode"
    )
    merger.add_argument("--price", action="append", default=[], metavar="FOLDER/DEVICE=PER_HOUR")
    merger.add_argument("--fail-slower", metavar="PERCENT", help="fail if the second folder is slower by more")
    merger.add_argument("--fail-worse", metavar="PERCENT", help="fail if its models score worse by more")
    return parser


def run(arguments: list[str]) -> NoReturn:
    if not is_writable(Path(".snakemake")) and not {"-d", "--directory"} & {
        word.partition("=")[0] for word in arguments
    }:
        raise UserError(
            f"Snakemake keeps its records in the working directory, and {Path.cwd()} is read-only. "
            "Run it from another folder, with absolute paths in the study."
        )
    # Snakemake opens study files before the Snakefile can, and meets a bad one with a traceback.
    known = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    known.add_argument("--configfile", "--configfiles", nargs="+", type=Path, default=[])
    for path in known.parse_known_args(arguments)[0].configfile:
        if str(path) in ("all", "download", "prune"):
            raise UserError(
                f"--configfile takes '{path}' for a file. Name the target first: devicebench run {path} ..."
            )
        read_yaml(path, TextKeeper)
        if encoding_of(path).lower() not in ("utf-8", "utf-8-sig"):
            arguments = [_with_file_replaced(argument, path) for argument in arguments]
    run_snakemake(["--snakefile", str(PIPELINE / "Snakefile"), *arguments])


def _with_file_replaced(argument: str, path: Path) -> str:
    """Return the argument with a UTF-8 copy in place of this study file, since Snakemake reads no other encoding."""
    option = ""
    if argument.startswith("--configfile"):
        option = argument.partition("=")[0] + "="
    if Path(argument.removeprefix(option)) != path:
        return argument
    copy = Path(".snakemake", "studies", digest(path.resolve()), path.name).absolute()
    write_whole(copy, path.read_text(encoding=encoding_of(path)), private=True)
    return f"{option}{copy}"


def init(folder: Path) -> int:
    targets = {PIPELINE / "config" / "starter.yaml": folder / "study.yaml"}
    for profile in ("cluster-generic", "slurm"):
        for file in sorted((PIPELINE / "profiles" / profile).glob("*.*")):
            targets[file] = folder / file.relative_to(PIPELINE)
    for source, target in targets.items():
        if target.exists():
            print(f"Kept {target}, which exists already")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
        print(f"Wrote {target}")
    print("Edit study.yaml, then: devicebench run --cores 4 --configfile study.yaml")
    return 0


if __name__ == "__main__":
    sys.exit(main())
