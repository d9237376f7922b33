"""`devicebench compare`."""

import re
from pathlib import Path

from devicebench.aggregate.write import write_results
from devicebench.compare.gate import gate
from devicebench.compare.merge import find_results, load_labelled, merge, set_price, set_reference
from devicebench.errors import UserError
from devicebench.report.write import report
from devicebench.study.layout import Layout, conclusion


def compare(folders: list[Path], output: Path, reference: str | None, prices: list[str], limit: str | None) -> int:
    if limit is not None and len(folders) != 2:
        raise UserError("--fail-slower compares two folders. Give exactly BEFORE and AFTER.")
    share = None if limit is None else _share(limit)
    sources, target = load_labelled(folders), Layout(output).report
    if any(target.glob(".study-*")) or target.resolve() in [find_results(f).parent.resolve() for f in folders]:
        raise UserError(f"--output: {target} holds a study's own report. Choose another folder.")
    merged = merge(sources)
    if reference:
        set_reference(merged, reference)
    for price in prices:
        set_price(merged, price)
    write_results(merged, target)
    report(target)
    print(conclusion(target))
    if share is None:
        return 0
    before, after = sources.values()
    verdict = gate(before, after, share)
    print("", *verdict.lines, "", "The gate passed." if verdict.passed else "The gate failed.", sep="\n")
    return 0 if verdict.passed else 1


def _share(typed: str) -> float:
    # Without the sign, 0.5 could be half a percent or fifty.
    if not re.fullmatch(r"\d+(\.\d+)? ?%", typed):
        raise UserError(f"--fail-slower: write '{typed}' as a percentage, such as 5%.")
    return float(typed[:-1]) / 100
