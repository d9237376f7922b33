"""The stage that takes short timings: its measurement, its keys and its records."""

import math
import subprocess
import sys
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest

from devicebench.devices.fork_servers import serving
from devicebench.devices.team import Team
from devicebench.errors import UserError
from devicebench.fast.order import Order
from devicebench.measure.time_cell import measure, time_cell
from devicebench.measure.timing import take_timings
from devicebench.records import Epoch
from devicebench.results.aggregate import aggregate
from devicebench.results.collect import collect
from devicebench.study.devices import Host
from devicebench.study.prune import prune
from devicebench.tasks.workload import Workload
from support import ONE_THREAD, ROOT, tiny, wait_for


@pytest.mark.parametrize(
    ("steps", "once", "per_step", "workers"),
    [
        (94, 0, 0.01, 0),
        (9000, 0.1, 0.001, 0),
        (500, 0.01, 2, 0),
        (801, 0, 0.03, 8),
        (12, 0.001, 0.001, 0),
        (1, 0, 1, 0),
    ],
    ids=["plain", "a long shuffle", "slow steps", "workers", "a short epoch", "one step"],
)
def test_a_timing_scales_to_the_epoch(monkeypatch, steps, once, per_step, workers):
    stride, trained = workers or 1, []

    def seconds(count):
        return once + per_step * stride * math.ceil(count / stride)

    def pretend(work, step, epoch, most_steps):
        count = len(work.steps_of(epoch)[:most_steps])
        trained.append(seconds(count))
        return Epoch(epoch=1, seconds=seconds(count), rows=count, share=count / steps, complete=True, train_loss=1)

    monkeypatch.setattr("devicebench.measure.time_cell.run_epoch", pretend)
    task = SimpleNamespace(experiment=SimpleNamespace(steps=None, epochs=2, workers=workers))
    work = Workload(task, None, Team(None), Order(steps, 1))
    assert measure(work, SimpleNamespace(techniques=()), 0.25)[0] == pytest.approx(seconds(steps))
    assert sum(trained) < 0.5 + 20 * seconds(1)


def test_the_keys(project):
    cluster = Host.here(4, True, False)
    study = project.write(timing_budget=None, currency=" € ").study()
    assert [study.config[key] for key in ("timing_budget", "margin_of_error", "currency")] == [30, 0.1, "€"]
    assert project.study(cluster).timing is None and project.write(timing_budget="0s").study().timing is None
    for typed in ("5%", 5, 0.05):
        other = project.write(timing_budget="2m", margin_of_error=typed).study()
        assert other.config["margin_of_error"] == 0.05 and other.cells == study.cells
    assert other.timing.keys == study.timing.keys and other.timing.key != study.timing.key
    with pytest.raises(UserError, match="raise repeats"):
        project.study(cluster)
    priced = project.write(tiny(target_accuracy=0.5), timing_budget=None, devices=[ONE_THREAD | {"price_per_hour": 1}])
    assert priced.study().timing == study.timing
    assert project.write(tiny(epochs=3), timing_budget=30).study().timing.keys != study.timing.keys
    for keys in ({"margin_of_error": 0}, {"margin_of_error": "small"}, {"timing_budget": -1}):
        with pytest.raises(UserError, match=next(iter(keys))):
            project.write(**keys).study()


def test_the_stage_keeps_what_it_has(project, monkeypatch):
    taken = []

    def in_this_process(command, threads, stdout, **options):
        _, _, name, number = command
        taken.append(name)
        if name.startswith("new"):
            return stdout.write(b"error: no luck")
        time_cell(study, study.cell(name), int(number))
        return 0

    monkeypatch.setattr("devicebench.measure.children.serving", lambda counts: nullcontext(in_this_process))
    monkeypatch.setattr("devicebench.measure.time_cell.timed_seconds", lambda _: 0.01)
    monkeypatch.setattr("devicebench.results.precision.rounds_wanted", lambda _: 2)
    devices = [{"name": name, "threads": 1} for name in ("cpu", "twin")]
    keys = {"devices": devices, "modes": "baseline", "timing_budget": "1h"}
    study = project.write(tiny(epochs=1), **keys).run()
    take_timings(study, ROOT / "scripts" / "time_cell.py")
    first = collect(study).cells
    assert all(each.timings for each in first) and sum(len(each.timings) for each in first) == len(taken)

    taken.clear()
    study = project.write(tiny(epochs=1), tiny(name="new", epochs=1), **keys).run("new")
    take_timings(study, ROOT / "scripts" / "time_cell.py")
    assert taken == ["new/cpu/baseline"] and [each.timings for each in collect(study).cells[:2]] == [
        each.timings for each in first
    ]
    aggregate(study)
    assert set(project.table().status) == {"ok"} and "timing failed: no luck" in project.table().note[2]

    new = study.timings("new")
    study = project.write(tiny(epochs=1), **keys).study()
    assert new in prune(study) and study.timings("tiny").exists() and study.layout.timed(study.timing.key).exists()


def test_a_timing_ends_with_its_job_or_its_time(tmp_path):
    script, log = tmp_path / "sleep.py", tmp_path / "log"
    script.write_text("import os, time; print(os.getpid(), flush=True); time.sleep(200)")
    with serving([]) as start, pytest.raises(subprocess.TimeoutExpired):
        start([script], 1, timeout=-1)  # Its deadline has just passed.
    log.write_text("")
    program = "from devicebench.devices.fork_servers import serving\nwith serving([]) as start: "
    program += f"start([{str(script)!r}], 1, stdout=open({str(log)!r}, 'w'))"
    job = subprocess.Popen([sys.executable, "-c", program])
    child = psutil.Process(int(wait_for(log.read_text)))
    job.kill()
    job.wait()
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: child.status() == psutil.STATUS_ZOMBIE, 20)
