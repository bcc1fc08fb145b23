"""The metrics, and the alerts in deploy/monitoring, with no job."""

import re
import subprocess

import pytest
import yaml

from ft_supervisor.events import schema
from ft_supervisor.sidecar.metrics import Metrics
from support.prometheus import MONITORING, needs_prometheus

HOUR = 60
STARTED = {"kind": "job_started"}
BEGAN = {"kind": "began", "folder": "f", "steps_lost": 0}
SAVE_FAILED = {"kind": "save_failed", "step": 1, "text": "full"}
SAVED = {"kind": "saved", "step": 1, "path": "f", "seconds": 1}
STOP = {"kind": "stop_requested", "signal": "SIGTERM", "grace": 30}
STEP = {"kind": "step_sample", "step": 1, "step_time": 1.0, "busy": {}}


def ended(code, closes_job=True):
    return {"kind": "job_ended", "exit_code": code, "summary": "", "closes_job": closes_job}


def members(*names):
    return {"kind": "membership", "members": list(names), "spares": [], "ranks": 2}


class Launcher:
    def __init__(self, events=None, start=0, end=7 * HOUR, steps=True, node="a"):
        """`events` are by the minute, with one or a list for each."""
        self._events, self._minutes, self._node = {start: STARTED} | (events or {}), range(start, end), node
        self._steps = self._minutes[2:] if steps is True else steps or ()

    def scrapes(self):
        """Yield the series, the minute and the value of each sample, for one scrape a minute."""
        metrics = Metrics()
        for minute in self._minutes:
            found = self._events.get(minute, [])
            step = [STEP | {"at": 60 * minute}] * (minute in self._steps)
            for each in [*(found if isinstance(found, list) else [found]), *step]:
                metrics.handle({"time": 60 * minute, "run": "r", "node": self._node, "attempt": 0} | each)
            for sample in (sample for family in metrics.collect() for sample in family.samples):
                yield selector(sample.name, sample.labels), minute, sample.value


def selector(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def cases():
    """Yield a name, the launchers, and the alerts that must fire at some time. No other may."""
    saving = {1: BEGAN} | dict.fromkeys(range(10, 7 * HOUR, 10), SAVED)
    stopped, both = {50: STOP, 51: ended(75)}, {1: members("a", "b")}
    yield "saves", [Launcher(saving)], []
    yield "saves by itself", [Launcher()], []
    yield "never saves", [Launcher({1: BEGAN})], ["FtOldCheckpoint"]
    yield "saves once", [Launcher({1: BEGAN, 9: SAVED})], ["FtOldCheckpoint"]
    yield "one save fails", [Launcher(saving | {20: SAVE_FAILED})], []
    yield (
        "all saves fail",
        [Launcher({1: BEGAN, 10: SAVE_FAILED, 20: SAVE_FAILED}, end=HOUR)],
        ["FtSavesFailing", "FtLauncherVanished"],
    )
    yield "the node that saved is lost", [Launcher(saving, end=6 * HOUR), Launcher({1: BEGAN}, node="b")], []
    yield "hangs at once", [Launcher(steps=None)], ["FtNoSteps"]
    yield "hangs later", [Launcher(steps=range(2, 9))], ["FtNoSteps"]
    yield "sets up slowly", [Launcher(steps=range(25, 7 * HOUR))], []
    yield "killed", [Launcher(end=50)], ["FtLauncherVanished"]
    yield "killed and replaced", [Launcher(end=50), Launcher(start=53)], []
    yield "lost its store", [Launcher({50: ended(75, False)}, end=51)], ["FtLauncherVanished"]
    yield "finished", [Launcher({50: ended(0)}, end=51), Launcher(end=50, node="b")], []
    yield "finished again", [Launcher({9: ended(0)}, end=10), Launcher(start=20, end=50)], ["FtLauncherVanished"]
    for code in 1, 70, 93:
        yield f"failed with {code}", [Launcher({50: ended(code)}, end=51)], ["FtJobFailed"]
    yield "an unhealthy pod", [Launcher({50: ended(71)}, end=51), Launcher(start=54)], []
    yield "requeued", [Launcher(stopped, end=52), Launcher(start=5 * HOUR, node="b")], []
    yield "no last scrape", [Launcher(stopped, end=51)], []
    yield "requeued and killed", [Launcher(stopped, end=52), Launcher(start=90, end=99)], ["FtLauncherVanished"]
    for name, last in {
        "left": {49: STOP, 51: ended(75, False)},
        "drained": {51: ended(69, False)},
        "unfit": {49: ended(93, False)},
    }.items():
        leaving, goes_on = Launcher(both | last, end=max(last) + 1, node="b"), both | {50: members("a")}
        yield name, [leaving, Launcher(goes_on | {90: ended(0)}, end=91)], []
        yield f"{name}, and then killed", [leaving, Launcher(goes_on, end=91)], ["FtLauncherVanished"]
    spare = {1: members("a")}
    yield (
        "a spare leaves",
        [Launcher(spare | {50: STOP, 51: ended(75, False)}, end=52, steps=None, node="b"), Launcher(spare, end=90)],
        ["FtLauncherVanished"],
    )
    late = Launcher({11: {"kind": "joined", "nodes": ["b"]}} | {50: STOP, 51: ended(75, False)}, 10, 52, None, "b")
    yield "a late spare leaves", [late, Launcher(spare, end=90)], ["FtLauncherVanished"]
    promoted = Launcher(spare | {5 * HOUR: [members("b"), BEGAN]}, steps=range(5 * HOUR + 20, 7 * HOUR), node="b")
    yield "a spare takes over", [Launcher(spare | saving, end=5 * HOUR), promoted], []


def check_with_promtool(folder, tests):
    rules = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": [each | {"interval": "1m"} for each in tests]}
    (folder / "test.yml").write_text(yaml.dump(rules, Dumper=yaml.CSafeDumper))
    done = subprocess.run(["promtool", "test", "rules", folder / "test.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@needs_prometheus
@pytest.mark.parametrize(
    "names", ["saves by itself|requeued|left, and then killed", pytest.param(".*", marks=pytest.mark.long)]
)
def test_over_hours_the_alerts_of_a_lost_or_stuck_run_fire_and_no_others(tmp_path, names):
    tests, query = [], 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[7h]))'
    for name, launchers, alerts in (each for each in cases() if re.fullmatch(names, each[0])):
        series, scraped = [], {}
        for key, minute, value in (sample for each in launchers for sample in each.scrapes()):
            scraped.setdefault(key, {})[minute] = value
        for key, known in scraped.items():
            values = (known.get(minute, "stale" if minute - 1 in known else "_") for minute in range(7 * HOUR))
            series.append({"series": key, "values": " ".join(map(str, values))})
        expected = [{"labels": selector("", {"alertname": each}), "value": 1} for each in alerts]
        check = {"expr": query, "eval_time": f"{7 * HOUR - 1}m", "exp_samples": expected}
        tests.append({"name": name, "input_series": series, "promql_expr_test": [check]})
    check_with_promtool(tmp_path, tests)


@pytest.mark.slow
@needs_prometheus
def test_each_alert_of_a_living_run_fires_for_a_sick_one_and_none_for_a_healthy_one(tmp_path):
    values = {  # by the minute: healthy, sick
        "ft_start_timestamp_seconds": ("0x300", "0x300"),
        "ft_step_timestamp_seconds": ("0+60x300", "0x300"),
        "ft_checkpoint_timestamp_seconds": ("0+60x300", "0x300"),
        "ft_restarts": ("1x300", "0x280 9x20"),
        "ft_max_restarts": ("10x300", "10x300"),
        "ft_faults_total": ("1x300", "0x280 9x20"),
        "ft_straggler": ("1x3", "1x300"),
        "ft_goodput_ratio": ("0.1x10 0.95x290", "0.5x300"),
    }
    series = [
        {"series": f'{name}{{run="{run}",node="{node}"}}', "values": each}
        for name, both in values.items()
        for run, each in zip(("healthy", "sick"), both, strict=True)
        for node in "abc"
    ]
    expected = [{"labels": '{run="sick"}', "value": 7}]
    check = {"expr": 'count by (run) (ALERTS{alertstate="firing"})', "eval_time": "299m", "exp_samples": expected}
    check_with_promtool(tmp_path, [{"input_series": series, "promql_expr_test": [check]}])


def test_a_rollback_is_counted_by_its_cause_and_not_as_a_fault():
    metrics = Metrics()
    metrics.handle(schema.to_record(schema.RolledBack("spike", 9, 5, 0, "", None)))
    samples = {each.name: each for family in metrics.collect() for each in family.samples}
    assert (samples["ft_rollbacks_total"].labels["cause"], samples["ft_rollbacks_total"].value) == ("spike", 1)
    assert "ft_faults_total" not in samples


def test_a_node_that_has_become_a_spare_shows_nothing_of_the_job():
    metrics = Metrics()

    def after(time, kind, attempt=0, **fields):
        metrics.handle({"time": time, "run": "r", "node": "b", "attempt": attempt, "kind": kind, **fields})
        return {sample.name: sample.value for family in metrics.collect() for sample in family.samples}

    idle = after(0, "job_started")
    assert idle.pop("ft_membership_timestamp_seconds") == 0
    assert idle == {"ft_start_timestamp_seconds": 0, "ft_ranks": 0, "ft_stalls_total": 0, "ft_save_failures_total": 0}
    after(1, "membership", members=["a", "b"], ranks=2)
    after(1, "attempt_started", pids=[7], first_rank=1, restart=0, max_restarts=1)
    after(2, "step_sample", step=1, step_time=1.0, at=2, busy={1: 0.5})
    member = after(3, "straggler", rank=1, culprit_node="b", busy=0.5, others_busy=0.1)
    assert [member[name] for name in ("ft_straggler", "ft_ranks", "ft_step")] == [1, 1, 1]
    assert after(4, "membership", 1, members=["a", "c"], ranks=2) == idle
