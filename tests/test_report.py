import math
import shutil

import pytest
from playwright.sync_api import sync_playwright

from devicebench.aggregate.comparison import comparisons
from devicebench.aggregate.write import write_results
from devicebench.records import Plan
from devicebench.report.answers import answer
from devicebench.report.sections.profile import where_time_goes
from devicebench.report.write import report
from invented import around, cell, failed, results, task_cell

HOSTILE = "<img src=x onerror=alert(1)> | *$x^$* 猫"
LONG = "a-device-with-a-name-that-goes-on-and-on-and-on-and-on"


def said(*cells, **options):
    found = answer(comparisons(results(*cells, **options))[0])
    return " ".join([found.headline, *found.sentences, *found.warnings])


def test_the_answer_names_the_winner_and_what_it_saves_and_costs():
    gpu = cell("gpu", "tuned", around(6), [0.901, 0.908, 0.921], gpus=1, setup=20.1)
    text = said(cell("cpu", "baseline", around(260)), gpu, prices={"gpu": 3.6, "cpu": 0.09})
    assert "Fastest: gpu (tuned)." in text and "43.3x (95% interval 42.4 to 44.3)" in text
    assert "no difference detected" in text and "equal" not in text
    assert "42.0 minutes less per run, for 0.080 a run in place of 0.065" in text
    assert "lowest cost is that of cpu (baseline)" in text


def test_close_cells_cannot_be_told_apart():
    text = said(cell("a", "tuned", [1, 1.1, 1.05]), cell("b", "tuned", [1.02, 0.98, 1.04]))
    assert "cannot be told apart" in text and "Fastest" not in text


def test_a_verdict_that_is_stricter_than_the_interval_shown_says_why():
    cells = [cell(name, "tuned", times) for name, times in [("a", [1.2, 1.5, 1.9]), ("b", [0.8] * 3), ("c", [2] * 3)]]
    assert "corrected for comparing every pair" in said(*cells)


def test_a_projection_is_labelled_on_the_first_screen():
    assert "is a projection" in said(cell("a", "tuned", around(2), status="timed"))


def test_the_answer_says_when_the_target_was_reached():
    cells = cell("a", "tuned", around(2)), cell("b", "tuned", [1, 1, 1], [0.9, 0.5, 0.9])
    assert "a (tuned) reached the target of 80% in 18.1 s" in said(*cells, target=0.8)
    assert "No cell reached the target of 99.5%" in said(*cells, target=0.995)
    assert "target" not in said(*cells)


def test_a_real_loss_of_accuracy_is_said():
    assert "accuracy is lower" in said(
        cell("a", "tuned", around(2)), cell("a", "mixed", around(1), [0.8, 0.812, 0.819])
    )


def test_a_task_is_answered_in_its_unit_and_metric():
    slow = task_cell("a", "tuned", around(2))
    text = said(slow, task_cell("b", "tuned", around(1), [2.1, 2.12, 2.12]), target="loss <= 2")
    assert "b (tuned) trains at 5,000 tokens/s, 2.00x" in text
    assert "Its loss is higher, which is worse: 2.113 against 1.910 (+0.20, 95% interval +0.19 to +0.22)" in text
    assert "a (tuned) reached the target of loss <= 2 in" in text and "accuracy" not in text
    assert "2.00 s per 100 steps, or 2,500 tokens/s. Test loss of a (tuned): 1.910." in said(slow)


@pytest.mark.parametrize(
    ("dice", "target", "expected"),
    [
        (0.8, "dice >= 0", "Its dice is higher, which is better"),
        (0.8, "dice <= 0", "Its dice is higher, which is worse"),
        (0.7000001, "dice >= 0", "Test dice is 0.7000 for both."),
        (math.nan, "dice >= 0", "b (tuned): its dice is left blank, as it is not finite"),
        (0.8, "dyce >= 0", "The target names 'dyce', which was not measured. Choose from: loss, dice."),
    ],
)
def test_what_is_said_of_a_users_metric(dice, target, expected):
    slow = task_cell("a", "tuned", around(2), others={"dice": 0.7})
    assert expected in said(slow, task_cell("b", "tuned", around(1), others={"dice": dice}), target=target)


def test_only_a_dropped_precision_reaches_the_first_screen_and_retired_names_do_no_harm():
    plan = Plan(techniques=["retired", "compile"], dropped={"bf16": "too old", "channels_last": "slower", "gone": "?"})
    (comparison,) = comparisons(results(cell("a", "mixed", around(1), plan=plan)))
    assert answer(comparison).warnings == ["a (mixed): no bf16: too old"]
    assert where_time_goes(comparison)[0].items[0].endswith("; the compiler fuses operators within each pass.")


def test_a_tasks_report_has_its_terms_and_nothing_of_classifiers(tmp_path):
    options = {"others": {HOSTILE: 0.25, "ratio": math.inf}, "unit": "<b>mRNAs"}
    cells = [task_cell(name, "baseline", around(seconds), **options) for name, seconds in [("a", 2), ("b", 1)]]
    cells.append(task_cell("c", "baseline", around(9), stopped=True, **options))
    for run in (run for each in cells for run in each.runs):
        run.model.notes, run.model.random_in_evaluation = ["The last layer was replaced."], True
    write_results(results(*cells, target="loss <= 2.15"), tmp_path)
    report(tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert "| Cell | Status | 100 steps | &lt;b&gt;mRNAs/s | Speed-up (95%) | Test loss | Set-up |" in text
    assert "A run is 950 steps, timed and scored every 100 steps." in text and "| reached | 800 |" in text
    assert "猫 | 0.2500 ± 0 | 0.2500 ± 0 |" in text and "| lm | lm.py | 10 | 70,000 + 10 |" in text
    assert "lm: The last layer was replaced." in text and "draws random numbers in evaluation" in text
    assert not [word for word in ("accuracy", "images", "per class", "latency", "none of") if word in text.lower()]
    html = (tmp_path / "report.html").read_text()
    assert "<b>" not in html and "<img src=x" not in html


def test_set_up_that_outweighs_the_gain_is_said():
    assert "20.0 s more per run" in said(cell("a", "tuned", around(2)), cell("b", "tuned", around(1), setup=30.1))


def test_more_devices_that_are_slower_are_called_so():
    text = said(cell("one", "tuned", around(1), gpus=1), cell("four", "tuned", around(2), gpus=4))
    assert "More devices are slower here: four (tuned) ran at 0.500x" in text


@pytest.fixture(scope="module")
def page_folder(tmp_path_factory):
    cells = [
        cell("cpu", "baseline", around(20), status="timed"),
        cell("gpu", "baseline", around(5), gpus=1),
        cell("gpu", "tuned", [0.2, 0.21, 0.3], gpus=1),
        cell(LONG, "tuned", around(0.5), gpus=4),
        failed("absent", "tuned", HOSTILE),
    ]
    for run in cells[1].runs:
        run.dataset.classes[0] = HOSTILE
    folder = tmp_path_factory.mktemp("report")
    write_results(results(*cells, prices={"gpu": 2}, target=0.95), folder)
    report(folder)
    return folder


def test_the_markdown_has_every_section_and_flags_a_doubt_in_each(page_folder):
    text = (page_folder / "report.md").read_text()
    sections = {part.partition("\n")[0]: part for part in text.split("\n## ")}
    for title in ["Speed-up", "Time to accuracy", "Same model?", "Where the time goes", "Inference", "Cost"]:
        assert "gpu, tuned (!)" in sections[title] and "| gpu, tuned |" not in sections[title]
    assert "missed in 3 of 3 runs" in sections["Time to accuracy"] and "(projected)" in sections["Speed-up"]
    assert "60% of each step is spent preparing batches" in text and "replayed as one graph" in text
    assert "gpu overtakes cpu from size 256; with the transfer, it overtakes cpu from size 1024" in text
    assert "<img" not in text and text.count("](figures/") == len(list(page_folder.glob("figures/*.svg"))) == 6


def test_a_study_in_which_everything_failed_has_a_report(tmp_path):
    write_results(results(failed("cpu", "baseline")), tmp_path)
    report(tmp_path)
    assert "Every cell failed." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_in_a_browser(page_folder, width):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("Chromium is not on the PATH")
    problems, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": width, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((page_folder / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        assert HOSTILE in page.inner_text("article")
    assert not problems and requests == [(page_folder / "report.html").as_uri()]
