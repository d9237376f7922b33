"""The first screen's answer on what serves fastest and cheapest."""

from devicebench.results.comparison import Comparison
from devicebench.results.report.blocks import Finding
from devicebench.results.report.contest import Contest, Standing
from devicebench.results.report.labels import Prices, name, plain_name, said_once
from devicebench.results.report.words import duration, number, series
from devicebench.results.serving import Served, batch_sizes, failure_of, was_asked

TOPIC = "Serving"


def finding(comparison: Comparison, prices: Prices) -> Finding | None:
    """Return the latency at the smallest batch size, and the throughput and cost at the largest."""
    if not any(map(was_asked, comparison.cells)):
        return None
    sizes = [size for size, at_size in comparison.serving.items() if at_size.timed]
    if not sizes:
        return Finding(TOPIC, "It was not measured, as no batch size could be served.")
    smallest, largest = sizes[0], sizes[-1]
    at_smallest, at_largest = comparison.serving[smallest], comparison.serving[largest]
    if Contest(at_largest).standing is Standing.TOO_BUSY:
        sentences = [fastest(comparison.serving[size], size) for size in sorted({smallest, largest})]
        return Finding(TOPIC, " ".join(sentences))
    subject = name(at_largest, at_largest.ranking[0])
    if Contest(at_smallest).standing is Standing.ALONE and subject == name(at_smallest, at_smallest.ranking[0]):
        subject = "it"
    start = f"At batch {largest:,}"
    if largest == smallest:
        start = "At that size"
    throughput = f"{start}, {subject} {_throughput(at_largest, largest, prices)}."
    return Finding(TOPIC, f"{fastest(at_smallest, smallest)} {throughput}")


def fastest(at_size: Comparison, size: int) -> str:
    """Return a sentence that says what answers fastest at one batch size."""
    contest = Contest(at_size)
    start = f"At batch {size:,},"
    best = name(at_size, contest.best)
    answers = f"answers in {duration(Served(contest.best, size).p50_seconds)}"
    if contest.standing is Standing.ALONE:
        return f"{start} {best} {answers}."
    if contest.standing is Standing.TOO_BUSY:
        return f"{start} the machine was too busy to tell {contest.question}."
    lead = contest.lead(contest.best, contest.rival, name(at_size, contest.rival))
    if contest.standing is Standing.WIN:
        return f"{start} {best} is the fastest: it {answers}, {lead}."
    if contest.standing is Standing.TIE:
        return f"{start} there is no clear winner: {best} {answers}, at {lead}."
    return f"{start} {contest.best_guess(best)}: it {answers}, at {lead}."


def _throughput(at_size: Comparison, size: int, prices: Prices) -> str:
    """Return a clause on the fastest cell's throughput and cost, and on the cheapest device if that is another."""
    best = Served(at_size.ranking[0], size)
    text = f"serves {number(best.items_per_second)} {at_size.serving_unit}/s"
    if best.cost_per_million is not None:
        text += f" for {prices.amount(best.cell, best.cost_per_million)} a million"
    priced = [cell for cell in at_size.ranking if cell.device.price_per_hour is not None]
    if not prices.are_comparable(priced):
        return text
    cheapest = min(priced, key=lambda cell: Served(cell, size).cost_per_million or 0)
    cost = prices.amount(cheapest, Served(cheapest, size).cost_per_million)
    if best.cost_per_million is None:
        return f"{text}; a million cost {cost} on {name(at_size, cheapest)}"
    if cheapest.records.device != best.cell.records.device:
        return f"{text}; the cheapest is {name(at_size, cheapest)}, at {cost}"
    return text


def unserved(comparison: Comparison) -> list[str]:
    """Return warnings on the sizes that cells could not serve though their jobs ran."""
    remarks = []
    for cell in comparison.cells:
        if failure_of(cell):
            continue
        for status, text in [("out_of_memory", "runs out of memory"), ("failed", "failed")]:
            sizes = [f"{size:,}" for size in batch_sizes(cell) if Served(cell, size).status == status]
            if sizes:
                remarks.append((plain_name(cell), f"serving {text} at batch {series(sizes)}"))
    return said_once(remarks)
