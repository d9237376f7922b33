"""Several cards, prices, changes and the recommendation. The traces here are invented."""

import pandas as pd
import pytest

import invented
from devicebench.config.cards import Card
from devicebench.counts import KernelLine, Kernels, MemoryLine, Peak
from devicebench.errors import UserError
from devicebench.forecast.forecasts import Forecaster, forecasts_for
from devicebench.forecast.variants import Setup, Variant, add_other_sizes
from devicebench.pipeline.one_command import _priced
from devicebench.records import ExperimentResults, Results
from devicebench.records.forecast import CountedStep, ModelPass, Passes, Sharding, Trace
from devicebench.results.aggregate import write_results
from devicebench.results.comparison import comparisons
from devicebench.results.forecasts import Wishes, forecasts_of
from devicebench.results.report.outlook import Outlook
from devicebench.results.report.sections.forecasts import forecast_answer
from devicebench.results.report.write import report

GIBIBYTE = 2**30
ROWS = 64


def trace(weights=2, activations=4, teraflops=100, **changes):
    """A model in bf16 with Adam. Checkpointing leaves a tenth of its activations, for a third more arithmetic."""

    def model_pass(activations, teraflops):
        line = KernelLine(Kernels("product", True, 0, 0, 100), teraflops * 1e10 / ROWS, 1e6)
        return ModelPass(kernels=[line], memory=[MemoryLine(0, 0, activations * GIBIBYTE / ROWS)], follows_rows=True)

    state = {"weights": weights * GIBIBYTE, "optimizer": 2 * weights * GIBIBYTE}
    parts = {
        "backward": state | {"activations": activations * GIBIBYTE},
        "optimizer": state | {"gradients": weights * GIBIBYTE},
    }
    most = max(sum(each.values()) for each in parts.values())
    plain = model_pass(activations, teraflops)
    step = CountedStep(
        kernels=plain.kernels_at(ROWS),
        peak=Peak(most, most),
        parts_by_phase=parts,
        trained_parameters=weights * GIBIBYTE // 2,
        dtype="bf16",
    )
    checkpointed = {"fp32": model_pass(activations / 10, teraflops * 4 / 3)}
    passes = Passes(rows=ROWS, plain={"fp32": plain}, checkpointed=checkpointed, checkpointing_line="checkpoint()")
    values = {"batch_size": ROWS, "steps": 1000, "blocks": 32, "block_bytes": weights * GIBIBYTE // 32} | changes
    made = Trace(experiment="net", counted={"fp32": step}, passes=passes, **values)
    add_other_sizes(made)
    return made


def on(card, **options):
    (forecast,) = forecasts_for(trace(**options), Card.model_validate(card))
    return forecast


def results_of(cards, cells=(), currency="USD", **options):
    wishes = Wishes(list(map(Card.model_validate, cards)), with_rented=not cards, currency=currency)
    return Results(
        config={"currency": currency},
        devices={cell.device: {"kind": "cuda"} for cell in cells},
        experiments={"net": ExperimentResults(recipe=invented.EXPERIMENT.model_dump(), dataset="sample")},
        cells=list(cells),
        forecasts=forecasts_of(trace(**options), wishes, list(cells)),
    )


def by_card(cards, **options):
    return {each.card: each for each in results_of(cards, **options).forecasts}


def outlook_of(cards, **options):
    return Outlook(*comparisons(results_of(cards, **options)))


def priced(card, price):
    return {"card": card, "price_per_hour": price}


@pytest.mark.parametrize("typed", ["h100-x8", "H100 x8", "8xH100", "8 x NVIDIA H100", {"card": "h100", "count": 8}])
def test_several_cards_are_known_however_they_are_typed(typed):
    assert Card.model_validate(typed).name == "h100-x8"


def test_more_cards_than_a_machine_holds_are_refused():
    with pytest.raises(ValueError, match="limit of 8"):
        Card.model_validate("16xh100")


def test_a_tasks_batch_is_split_and_a_scripts_steps_are():
    one, task, script = on("h100"), on("h100-x8"), on("h100-x8", style="script")
    assert (task.steps, script.steps, on("h100", style="script", processes=8).steps) == (1000, 125, 8000)
    assert task.step_seconds.value < one.step_seconds.value / 4 < script.step_seconds.value / 4
    assert 7 < one.run_seconds.value / script.run_seconds.value < 8


def test_ddp_adds_its_buckets_and_fsdp_shares_out_all_but_a_few_blocks():
    def live(**setup):
        return Variant(trace(weights=16, activations=32, style="script"), "fp32", Setup(**setup)).peak().live_bytes

    assert live(count=8) - live() == 16 * GIBIBYTE
    assert live(count=8, is_sharded=True) / GIBIBYTE == 3 * 16 / 8 + 32 + 5 * 16 / 32


def test_a_sharded_scripts_weights_count_in_the_type_that_they_are_stored_in():
    in_fp32 = Sharding(more_bytes=16 * GIBIBYTE, more_trained_bytes=16 * GIBIBYTE)
    sharded = trace(weights=16, activations=32, style="script", sharding=in_fp32)
    assert Variant(sharded, "fp32", Setup()).peak().live_bytes / GIBIBYTE == 2 * 4 * 16
    assert forecasts_for(sharded, Card.model_validate("h100-x8"))[0].parallel == "fsdp"


@pytest.mark.parametrize(
    ("settings", "gibibytes"),
    [
        ({}, 6 + 32 + 2.5),
        ({"units": 1}, 6 + 32 + 2 * 16),
        ({"units": 33, "kept_units": 33}, 6 + 32 + 16 + 1.5),
        ({"is_replicated": True}, 48 + 32 + 16),
    ],
)
def test_a_scripts_own_settings_of_fsdp_count(settings, gibibytes):
    sharded = trace(weights=16, activations=32, style="script", processes=8, sharding=Sharding(**settings))
    setup = Forecaster(sharded, "fp32").setup_for(Card.model_validate("h100-x8"))
    assert Variant(sharded, "fp32", setup).peak().live_bytes / GIBIBYTE == gibibytes


def test_a_scripts_micro_batches_add_up_to_its_batch():
    odd = trace(style="script")
    odd.batch_size, odd.passes.rows, odd.counted["fp32"].backward_passes = 36, 12, 3
    odd.counted["fp32"].peak_by_micro_batches = {}
    add_other_sizes(odd)
    assert list(odd.counted["fp32"].peak_by_micro_batches) == [4, 6, 9, 12, 18, 36]


def test_the_exchange_sets_the_pace_over_pcie_and_then_more_cards_do_not_pay():
    over_pcie, over_nvlink = (on(card, weights=4, teraflops=200) for card in ("l40s-x8", "h100-x2"))
    all_reduce_seconds = 2 * 7 / 8 * 4 * GIBIBYTE / 11.5e9
    assert over_pcie.limited_by == "communication" != over_nvlink.limited_by
    assert all_reduce_seconds < over_pcie.step_seconds.value < 1.2 * all_reduce_seconds
    fewer, more = outlook_of(["l40s", "l40s-x8"], weights=4, teraflops=200).choice.poor_scaling()
    assert (fewer.card, more.card) == ("l40s", "l40s-x8")
    assert outlook_of(["h100", "h100-x2"], weights=4, teraflops=200).choice.poor_scaling() is None


def test_the_users_price_wins_also_for_more_of_that_card_and_a_mixture_is_said():
    cards = [priced("h100", 2), "h100-x8", "l40s", "rtx4090"]
    prices = {name: (each.price_per_hour, bool(each.price_list)) for name, each in by_card(cards).items()}
    assert prices == {"h100": (2, False), "h100-x8": (16, False), "l40s": (1.9512, True), "rtx4090": (None, False)}
    notes = " ".join(forecast_answer(*comparisons(results_of(cards))).warnings)
    assert "your own price for the H100" in notes and "Modal's list prices of 2027" in notes and "RTX 4090" in notes


def test_list_prices_never_stand_beside_another_currency():
    assert by_card([priced("h100", 2), "l40s"], currency="EUR")["l40s"].cost_per_run is None
    assert by_card(["h100", "l40s"], currency="EUR")["l40s"].currency == "USD"


def test_a_price_on_the_command_line_goes_to_its_card():
    assert _priced("l40s,H100,t4", ["h100=2.5,l4=1"]) == ["l40s", priced("h100", "2.5"), "t4", priced("l4", "1")]
    with pytest.raises(UserError, match=r"h100=2\.50"):
        _priced("rented", ["2.5"])


def test_the_cheapest_that_is_sure_to_fit_is_recommended_and_a_near_one_ties():
    cards = [priced("t4", 0.01), priced("a100-80gb", 1), priced("h100", 2.9), priced("h200", 9)]
    choice = outlook_of(cards, activations=40).choice
    assert (choice.recommended.card, choice.fastest.card) == ("a100-80gb", "h200")
    assert [[each.card for each in tied] for tied in (choice.as_cheap(), choice.as_fast())] == [
        ["h100"],
        ["h100", "h200"],
    ]
    assert choice.cheapest_with_a_change().forecast.card == "t4"


def test_the_default_cards_suit_the_step():
    assert "t4" in by_card([]) and "h100-x8" not in by_card([]) and "h100-x8" in by_card([], steps=10**6)
    large = by_card([], weights=130, style="script")
    assert all(each.parallel == "fsdp" for each in large.values()) and large["b200-x4"].fits == "yes"


def test_each_change_that_makes_it_fit_is_listed_with_its_line():
    changes = {each.name: each for each in by_card(["a100-40gb"], weights=4, activations=48)["a100-40gb"].changes}
    assert {name: each.how for name, each in changes.items() if name != "sharding"} == {
        "accumulation": "micro_batches: 4",
        "checkpointing": "checkpoint()",
    }
    plain = on("a100-40gb", weights=4)
    assert changes["checkpointing"].forecast.step_seconds.value == pytest.approx(4 / 3 * plain.step_seconds.value, 0.01)
    assert changes["sharding"].forecast.card == "a100-40gb-x2"


def test_changes_are_joined_only_where_none_is_enough():
    changes = by_card(["a100-40gb"], weights=10, activations=48)["a100-40gb"].changes
    assert [each.name for each in changes if each.learning] == [
        "accumulation and 8-bit optimizer",
        "checkpointing and 8-bit optimizer",
    ]


def test_a_change_that_saves_less_than_a_tenth_is_not_listed():
    (change,) = by_card(["h100"], loader_seconds=0.5)["h100"].changes
    assert (change.how, change.forecast.limited_by) == ("workers: 4", "arithmetic")
    assert by_card(["h100"], loader_seconds=0.01)["h100"].changes == []


def test_a_measured_card_scales_the_others_and_keeps_its_own_forecast():
    cell = invented.cell("rented", "baseline", [8, 8, 8], gpus=1)  # An epoch of 8 s has 8 steps.
    for run in cell.runs:
        run.hardware.gpus, run.batch_size = ["NVIDIA A100-SXM4-80GB"], ROWS
    anchored, alone = by_card(["h100"], cells=[cell]), by_card(["h100", "a100-80gb"])
    slowness = 1 / alone["a100-80gb"].step_seconds.value
    assert anchored["h100"].step_seconds.value == pytest.approx(slowness * alone["h100"].step_seconds.value)
    assert anchored["a100-80gb"].step_seconds == alone["a100-80gb"].step_seconds
    assert anchored["a100-80gb"].run_seconds.value == pytest.approx(1000)

    cell.runs[0].batch_size = 2 * ROWS
    assert by_card(["h100"], cells=[cell])["h100"].step_seconds == alone["h100"].step_seconds


def test_cards_that_do_not_differ_are_one_line():
    answer = forecast_answer(*comparisons(results_of([], other_host_seconds=50)))
    assert len(answer.table.rows) == 1 and answer.figure is None and answer.headline.lead == "Rent one T4:"


def test_the_forecast_of_a_script_that_was_skipped_is_shown_once(tmp_path):
    skipped = invented.cell(
        "cpu", "baseline", [1], status="skipped", why_skipped="it names CUDA", training=None, epochs=[]
    )
    skipped.evaluations = []
    write_results(results_of(["t4", "h100"], cells=[skipped]), tmp_path)
    report(tmp_path)
    assert (tmp_path / "report.md").read_text().count("Forecast time") == 1


def test_the_files_hold_the_decision(tmp_path):
    write_results(results_of(["t4", "h100", "h100-x8"], activations=40), tmp_path)
    report(tmp_path)
    forecasts, changes = (pd.read_csv(tmp_path / name) for name in ("forecasts.csv", "changes.csv"))
    assert forecasts[["card", "count"]].values.tolist() == [["t4", 1], ["h100", 1], ["h100-x8", 8]]
    assert forecasts.cost_per_run[2] == pytest.approx(forecasts.run_seconds[2] / 3600 * 8 * 3.9492)
    names = "experiment card change fits step_seconds run_seconds peak_memory_bytes cost_per_run"
    assert list(changes.columns[:8]) == names.split() and set(changes.card) == {"t4"} and set(changes.fits) == {"yes"}
    assert (tmp_path / "summary.txt").read_text().splitlines()[1].startswith("Rent one H100 SXM: about")
    assert "Forecast cost against time" in (tmp_path / "report.html").read_text()
