"""Where a restart's time went, from made-up logs."""

import json

import pytest

from support.ftctl import ftctl


def event(time, kind, attempt=0, node="a", **fields):
    return {"v": 1, "time": time, "run": "r", "node": node, "attempt": attempt, "kind": kind, **fields}


def line(number, text):
    return {"file": "/code/train.py", "number": number, "text": text}


def timed(time, attempt, setup, data=8.0, node="a", is_managed=True, code="tokenize()"):
    lines = [
        {"line": line(3, code), "stage": "setup", "seconds": setup, "can_move": False},
        {"line": line(7, "data = read() <b>"), "stage": "model", "seconds": data, "can_move": True},
        {"line": line(9, "DDP(net)"), "stage": "model", "seconds": 9.0 - data, "can_move": False},
    ]
    stages = {"setup": setup, "group": 0.5, "model": 9.0, "load": 0.5, "first_step": 1.0}
    about = {
        "rank": int(node == "b"),
        "ago": 0.0,
        "setup_end": line(5, "init_process_group()"),
        "is_managed": is_managed,
    }
    step = {"step": 1 + attempt, "count": 1, "counted_by": "run", "ago": 0.0, "paused": 0.0}
    return [
        event(time, "steps", attempt, node, **step),
        event(time, "start_timed", attempt, node, lines=lines, **stages, **about),
    ]


def started(time, attempt, node="a", **fields):
    return event(time, "attempt_started", attempt, node, pids=[1], first_rank=int(node == "b"), **fields)


def report(folder, *restart):
    """The fault is named at 20 s."""
    events = [event(0, "job_started"), started(1, 0), *timed(16, 0, 4.0), event(20, "fault", cause="signal"), *restart]
    (folder / "events.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in events))
    ftctl("report", folder, "--html", folder / "page.html")
    return json.loads(ftctl("report", "--json", folder).stdout)["starts"], ftctl("report", folder).stdout


def test_the_stages_reach_from_the_fault_to_the_first_step_and_the_saving_is_that_of_the_moved_lines(tmp_path):
    (first, restart), text = report(tmp_path, started(22, 1, is_after_setup=True), *timed(33, 1, 0.0))
    assert restart["seconds"] == {"launcher": 2, "setup": 0, "group": 0.5, "model": 9, "load": 0.5, "first_step": 1}
    assert (first["total"], restart["total"], first["saving"], restart["saving"]) == (15, 13, 8, 8)
    advice = "Move train.py:7 (8.00 s) above train.py:5, `init_process_group()`, unless it needs the process group"
    page = (tmp_path / "page.html").read_text()
    assert all(
        advice in each and "would save about 8.00 s" in each and "after the set-up" in each for each in (text, page)
    )
    assert "data = read() <b>" in text and "<b></code>" not in page


@pytest.mark.parametrize("is_logged_first", [True, False])
def test_a_repeated_setup_is_shown_with_its_reason_and_counts_as_a_saving(tmp_path, is_logged_first):
    both = [event(22, "setup_repeated", 1, reason="it has started a thread"), started(22, 1)]
    (first, restart), text = report(tmp_path, *both[:: 1 if is_logged_first else -1], *timed(37, 1, 4.0))
    assert (first["setup_repeated"], restart["setup_repeated"], restart["saving"]) == (
        None,
        "it has started a thread",
        12,
    )
    assert "The script started from the top: it has started a thread." in text


def test_a_script_that_resumes_itself_is_told_that_moving_lines_is_not_enough(tmp_path):
    (_, restart), text = report(tmp_path, started(22, 1), *timed(37, 1, 4.0, is_managed=False))
    assert restart["saving"] == 12 and "runs from the top in each restart" in text and "Then move train.py:7" in text


def test_the_node_that_the_others_waited_for_is_shown_and_a_trifle_gets_no_advice(tmp_path):
    starts = [started(22, 1, node, is_after_setup=True) for node in "ab"]
    (_, restart), text = report(tmp_path, *starts, *timed(33, 1, 0.0, data=0.1), *timed(33, 1, 0.0, data=0.2, node="b"))
    assert (restart["node"], restart["saving"]) == ("b", 0) and "Move" not in text


def test_a_setup_of_which_a_part_runs_again_is_shown_with_its_reason(tmp_path):
    reason = event(22, "setup_repeated", 1, reason="rank 0 reads MASTER_PORT")
    (_, restart), text = report(tmp_path, reason, started(22, 1, is_after_setup=True), *timed(37, 1, 4.0))
    assert restart["saving"] == 12 and "Part of the set-up ran again: rank 0 reads MASTER_PORT." in text


def test_a_slow_import_that_a_restart_repeats_is_explained(tmp_path):
    _, text = report(tmp_path, started(22, 1), *timed(37, 1, 4.0, is_managed=False, code="import timm"))
    assert "train.py:3, `import timm`, is not preloaded" in text and "--ft-preload" in text
