"""A report takes no more memory for a long log, and holds nothing private."""

import gc
import json
import tracemalloc

import pytest

from ft_supervisor.report import builder, history, page, spool
from support.ftctl import ftctl

ERROR = {"type": "ValueError", "text": "bad", "place": "x.py:1", "stack": "", "exit_code": 1}
FAULT = {"cause": "exception", "rank": 1, "pid": 2, "status": 1, "step": None, "timeout": None, "others": []}
FAULT |= {"diagnosis": "exception", "culprit_node": "a", "place": "", "is_stopped": False, "is_certain": True}
FAULT |= {"ranks": [], "stacks": None}


def log(attempts, stretches, nodes="a", is_requeued=False):
    """Steps take 1 s and restarts 2 s, and each attempt but the first redoes a step."""
    now = step = number = 0

    def events(kind, after, **fields):
        nonlocal now
        now += after
        for place, node in enumerate(nodes):
            common = {"time": now, "run": "r", "node": node, "file": node, "attempt": number, "kind": kind}
            yield common | fields | {"first_rank": 2 * place}

    for index in range(attempts):
        number, step = 0 if is_requeued else index, max(step - 1, 0)
        yield from events("job_started", 0) if number == 0 else ()
        yield from events("attempt_started", 2, pids=[1, 2])
        for count in [1, *[10] * stretches]:
            step += count
            times = {"seconds": count if count > 1 else None, "median": 1, "longest": 1, "paused": 0, "ago": 0}
            yield from events("steps", count, step=step, count=count, counted_by="run", **times)
        yield from events("fault", 0, **FAULT, error=ERROR)


@pytest.fixture
def small_windows(monkeypatch):
    for module, name, size in (
        (builder, "_MAX_SPANS", 32),
        (history, "_MAX_LATENESS", 40),
        (history, "_MAX_STRETCHES", 64),
        (spool, "_BATCH", 16),
    ):
        monkeypatch.setattr(module, name, size)


@pytest.mark.parametrize(
    "shape",
    [
        lambda scale: (100 * scale, 1),
        lambda scale: (70 * scale, 1, "abc"),
        lambda scale: (100 * scale, 1, "a", True),
        lambda scale: (2, 400 * scale, "ab"),
    ],
    ids=["faults", "nodes", "launches", "steps"],
)
@pytest.mark.slow
def test_a_longer_log_takes_no_more_memory_and_adds_up(small_windows, shape):
    def measure(scale):
        gc.collect()
        tracemalloc.start()
        try:
            return builder.build_report(log(*shape(scale))), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, little), (found, much) = measure(1), measure(5)
    assert much < 1.5 * little
    report, (attempts, stretches, *_) = found.report, shape(5)
    assert (report.attempts, len(report.faults), report.step_time) == (attempts, attempts, 1)
    assert [each.steps_redone for each in report.faults] == [1] * (attempts - 1) + [None]
    assert report.seconds["kept"] == pytest.approx(report.step) and report.step == 10 * stretches * attempts + 1
    assert sum(report.seconds.values()) == pytest.approx(report.wall_time)
    assert f'id="fault-{attempts}"' in page.render(found, False)


def test_no_report_of_an_earlier_releases_log_has_its_arguments(tmp_path, monkeypatch):
    command = ["train.py", "--token=FAKE_TOKEN", "--data", "https://me:swordfish@host/set", "experiment-seven"]
    started, *middle, fault = log(1, 1)
    events = [started | {"command": command}, *middle, fault | {"error": ERROR | {"text": f"{command} made-up value"}}]
    summary = f"stopped by SIGTERM. To resume from step 11, run: ft_launcher {' '.join(command)}"
    events += [fault | {"kind": "warning", "text": "swordfish?"}, fault | {"kind": "job_ended", "summary": summary}]
    (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    monkeypatch.setenv("PRIVATE", "made-up value")
    shown = [ftctl("report", tmp_path, *flags).stdout for flags in ([], ["--json", "--html", tmp_path / "p"])]
    assert len(json.loads(shown[1])["faults"]) == 1
    for text in [*shown, (tmp_path / "p").read_text()]:
        assert "To resume from step 11" in text and "--token=***" in text
        assert [each for each in ("FAKE_TOKEN", "swordfish", "experiment-seven", "made-up") if each in text] == []
