"""The report and the launcher's summary, from made-up logs."""

import json
import os
import re
import shutil
from operator import itemgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ft_supervisor.events.reader import read_records, upgrade
from ft_supervisor.report import page, phrases, plain_text, summary
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.losses import Curve, Point
from ft_supervisor.report.spool import Spool
from ft_supervisor.terminal import console_for
from support.ftctl import ftctl
from support.harness import DATA


def event(time, kind, node="a", attempt=0, **fields):
    return {"v": 1, "time": time, "run": "r", "node": node, "file": node, "attempt": attempt, "kind": kind, **fields}


def steps(time, step, count, *where):
    fields = {"seconds": count if count > 1 else None, "median": 1.0, "longest": 1.0, "paused": 0.0, "ago": 0.0}
    return event(time, "steps", *where, step=step, count=count, counted_by="run", **fields)


def started(time, first_rank, *where):
    return event(time, "attempt_started", *where, pids=[1, 2], first_rank=first_rank)


LOSS = {"cause": "node_lost", "rank": None, "culprit_node": "a", "lost_nodes": ["a"], "lost_ranks": [0, 1]}
# Steps take 1 s. The leader is lost in step 21, a spare takes its place from step 15, and the job is requeued.
THREE_NODES = [
    *(event(0, "job_started", node) for node in "ab"),
    *(started(5, 0, "a"), started(5, 2, "b"), steps(11, 1, 1, "a"), steps(11, 1, 1, "b"), steps(15, 5, 4, "a")),
    *(event(16, "job_started", "c"), steps(20, 10, 5, "a"), event(40, "node_lost", "b", nodes=["a"], limit=10)),
    *(event(40, "fault", "b", **LOSS), steps(30, 20, 19, "b") | {"time": 41, "ago": 11}),
    *(started(42, 0, "c", 1), started(42, 2, "b", 1), steps(44, 16, 1, "b", 1), steps(58, 30, 14, "b", 1)),
    *(event(60, "job_ended", node, 1, exit_code=75, summary="stopped.") for node in "bc"),
    *(event(80, "job_started", "d"), started(82, 0, "d"), steps(85, 31, 1, "d"), steps(99, 45, 14, "d")),
    event(100, "job_ended", "d", exit_code=0, summary="finished."),
]


def on_each(writers, time, kind, attempt=0, **fields):
    """The first node's is the original."""
    return [event(time, kind, node, attempt, is_echo=node != writers[0], **fields) for node in writers]


def assigned(time, attempt, members, spares=""):
    told = on_each(members + spares, time, "membership", attempt, members=list(members), ranks=2 * len(members))
    return told + [started(time, 2 * place, node, attempt) for place, node in enumerate(members)]


def data_from(events, nodes=None):
    found = build_report(
        sorted((each for each in events if not nodes or each["node"] in nodes), key=itemgetter("time"))
    )
    assert sum(found.report.seconds.values()) == pytest.approx(found.report.wall_time)
    return found


def report_from(events, nodes=None):
    return data_from(events, nodes).report


def with_lists(report):
    return {name: list(each) if isinstance(each, Spool) else each for name, each in vars(report).items()}


SLOW = {"rank": 2, "culprit_node": "b", "busy": 0.9, "others_busy": 0.5}
# Node b is slow, and gives way to the spare c. Then c is told to leave, and b runs ranks again.
GIVING_WAY = [
    *(event(0, "job_started", node) for node in "abc"),
    *assigned(4, 0, "ab", "c"),
    *(steps(time, step, count, node) for node in "ab" for time, step, count in ((6, 1, 1), (15, 10, 9))),
    *on_each("ab", 8, "stall"),
    *on_each("ba", 12, "straggler", **SLOW),
    *on_each("bac", 13, "warning", text="b gives way."),
    *assigned(17, 1, "ac", "b"),
    *(steps(time, step, count, node, 1) for node in "ac" for time, step, count in ((19, 11, 1), (28, 20, 9))),
    *on_each("cab", 28.5, "node_left", 1, nodes=["c"]),
    event(29, "job_ended", "c", 1, exit_code=75, summary="this node has left the job."),
    *assigned(30, 2, "ab"),
    *(steps(time, step, count, node, 2) for node in "ab" for time, step, count in ((32, 21, 1), (36, 25, 4))),
    *on_each("ba", 36, "stop_requested", 2, signal="SIGUSR1", rank=3),
    event(39, "job_ended", "a", 2, exit_code=75, summary="requeued.", closes_job=True),
    event(40, "job_ended", "b", 2, exit_code=75, summary="stopped.", closes_job=False),
]


def test_a_planned_change_of_nodes_is_no_fault_and_an_echo_counts_once():
    report = report_from(GIVING_WAY)
    assert (list(report.faults), report.launches, report.attempts, report.stalls) == ([], 1, 3, 1)
    assert [(each.node, each.time, each.until) for each in report.stragglers] == [("b", 12, 15)]
    assert [(each.went, each.came, each.cost) for each in report.changes] == [(["b"], ["c"], 3), (["c"], ["b"], 3)]
    assert [(each.node, each.text, each.count) for each in report.warnings] == [
        ("b", "b gives way.", 1),
        ("b", "rank 3 got SIGUSR1, which stops the job.", 1),
    ]
    assert (report.seconds["kept"], report.seconds["restart"], report.summary) == (25, 6, "requeued.")


def test_a_node_that_leaves_does_not_end_the_job():
    so_far = [each for each in GIVING_WAY if each["time"] < 30]
    assert report_from(so_far).exit_code is None
    assert report_from(so_far, "c").summary == "this node has left the job."


def test_one_nodes_log_says_what_it_has_not_seen():
    report = report_from(GIVING_WAY, "b")
    assert (report.nodes, report.unread_nodes, report.stalls, len(report.stragglers)) == (["a", "b"], ["a"], 1, 1)
    assert (report.seconds["kept"], report.seconds["unseen"], report.seconds["restart"]) == (15, 15, 1)
    assert phrases.summary(data_from(GIVING_WAY, "b").totals)[0].startswith("goodput at least 37.5%")
    as_spare = report_from([each for each in GIVING_WAY if each["time"] < 30], "b")
    assert (as_spare.seconds["unseen"], as_spare.seconds["paused"]) == (13.5, 0)
    assert report_from(GIVING_WAY, "c").seconds["unseen"] == 17


def test_a_requeue_on_more_nodes_after_a_kill_with_no_last_line_is_a_new_launch():
    first = [event(0, "job_started"), *assigned(1, 0, "a"), steps(3, 1, 1), steps(7, 5, 4)]
    second = [*(event(20, "job_started", node) for node in "bc"), *reversed(assigned(21, 0, "bc")[2:])]
    report = report_from([*first, *assigned(20.5, 0, "bc")[:2], *second, steps(23, 4, 1, "b")])
    assert (report.launches, report.attempts, report.seconds["between_launches"]) == (2, 2, 13)
    assert report.seconds["redone"] == 2


def test_a_stack_is_the_culprits_where_ranks_on_two_nodes_have_one_pid():
    ranks = [{"rank": rank, "pid": 7, "threads": [{"frames": [[f"{rank}.py", 1, "f"]]}]} for rank in (0, 2)]
    hang = on_each("ab", 9, "fault", cause="hang", rank=2, pid=7, culprit_node="b", ranks=ranks)
    (fault,) = report_from([*assigned(1, 0, "ab"), *hang]).faults
    assert (fault.node, fault.stack) == ("b", '  File "2.py", line 1, in f')


def test_steps_are_lost_once_where_a_second_fault_comes_before_the_resume():
    events = [started(1, 0), steps(3, 1, 1), steps(7, 5, 4), event(7, "fault"), started(8, 0, "a", 1)]
    events += [event(9, "fault", "a", 1), started(10, 0, "a", 2), event(11, "resumed", "a", 2, step=2, steps_lost=3)]
    assert [each.steps_redone for each in report_from([*events, steps(12, 3, 1, "a", 2)]).faults] == [3, 0]


def test_a_fault_in_a_later_run_is_costed_by_that_runs_resume():
    events = [started(1, 0), steps(3, 1, 1), steps(52, 50, 49), event(52, "fault"), started(53, 0, "a", 1)]
    events += [event(54, "resumed", "a", 1, step=10, origin="the first Run's", after_fault=None)]
    events += [event(55, "resumed", "a", 1, step=48, origin="memory", after_fault=3.0)]
    (fault,) = report_from(events).faults
    assert (fault.steps_redone, fault.resumed_from) == (2, "step 48 (memory)")


def test_a_folder_for_each_node_reads_as_one_and_leaves_other_runs_out(tmp_path):
    for each in [*GIVING_WAY, event(1, "job_started", "other") | {"run": "another"}]:
        (folder := tmp_path / each["node"]).mkdir(exist_ok=True)
        with open(folder / "events.jsonl", "a") as file:
            print(json.dumps(each), file=file)
    assert len(events := read_records(tmp_path)) == len(GIVING_WAY)
    assert with_lists(build_report(events).report) == with_lists(report_from(GIVING_WAY))


@pytest.mark.parametrize(("exit_code", "launches"), [(0, 1), (75, 2)])
def test_a_new_job_with_the_id_of_a_finished_one_is_another_run(exit_code, launches):
    events = []
    for at, job in ((0, "1"), (100, "1.job2")):
        events.append(event(at, "job_started", "a") | {"job": job})
        events.append(event(at + 1, "attempt_started", "a") | {"pids": [7]})
        events.append(event(at + 2, "job_ended", "a") | {"exit_code": exit_code, "closes_job": True})
    assert build_report(events).report.launches == launches


def test_nodes_that_share_a_console_print_one_summary(capfd):
    for node in "ab":
        show = summary.handler(os.devnull, shows_echoes=False)
        for each in GIVING_WAY:
            if each["node"] == node:
                show(upgrade(each))
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("ft: goodput 64.1% of 39.0 s.")


def test_the_report_covers_all_nodes_and_launches():
    report = build_report(THREE_NODES).report
    assert (report.launches, report.attempts, report.nodes, report.step) == (2, 3, list("abcd"), 45)
    assert {use: seconds for use, seconds in report.seconds.items() if seconds} == {
        "kept": 45,
        "redone": 5,
        "detection": 10,
        "restart": 3,
        "start_up": 14,
        "shutdown": 3,
        "between_launches": 20,
    }
    (fault,) = report.faults
    assert (fault.node, fault.rank, fault.cost, fault.steps_redone, fault.recovery) == ("a", None, 18, 5, 14)
    assert (report.goodput, fault.lost_ranks) == (0.45, [0, 1])


@pytest.mark.slow
@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_log_with_any_events_missing_or_damaged_still_adds_up(data):
    log = data.draw(st.sampled_from([THREE_NODES, sorted(GIVING_WAY, key=itemgetter("time"))]))
    junk = st.sampled_from([None, -1, 0, 10**30, float("nan"), "text", [], {}])
    events = [dict(each) for each in log if data.draw(st.integers(0, 5)) < 5]
    for each in data.draw(st.lists(st.sampled_from(events), max_size=4)) if events else ():
        each[data.draw(st.sampled_from([*list(each)[7:], "timeout", "error"]))] = data.draw(junk)
    if built := build_report(events):
        assert sum(built.report.seconds.values()) == pytest.approx(built.report.wall_time)
        assert "nan" not in re.findall(r"\w+", "".join(re.findall(r'="[^"]*"', page.render(built, False))))
        phrases.summary(built.totals)


def test_an_earlier_releases_log_opens_with_torn_lines_and_unknown_kinds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(DATA / "events-1", tmp_path / "ft_logs" / "old")
    whole = read_records(folder)
    with open(folder / "events.jsonl", "ab") as file:
        file.write(json.dumps(whole[-1] | {"kind": "from_the_future"}).encode() + b'\n[]\n\xff\n{"v": 1, "time": 17')
    assert len(read_records(folder)) == len(whole) + 1
    report = json.loads(ftctl("report", "--json").stdout)
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_time"])
    assert [(each["rank"], each["cause"], each["steps_redone"]) for each in report["faults"]] == [(1, "signal", 2)]
    assert report["goodput"] is None and report["faults"][0]["restart"] > 0
    assert "Goodput is unknown" in ftctl("report", "old").stdout
    assert (
        ftctl("report", "odl", exit_code=2).stderr == "ftctl: there is no run 'odl'. The runs under ft_logs/ are old\n"
    )


def test_a_restart_on_request_is_no_fault_and_is_not_charged_for_the_stall_before_it():
    report = report_from(
        [
            *(event(0, "job_started"), *assigned(1, 0, "ab"), steps(3, 1, 1), steps(12, 10, 9)),
            *(*on_each("ab", 1012, "restart_requested"), *assigned(1013, 1, "ab")),
            *(steps(1016, 10, 1, "a", 1), event(1016, "job_ended", "a", 1, exit_code=0, summary="finished.")),
        ]
    )
    assert [(each.time, each.cost, each.steps_redone) for each in report.requested_restarts] == [(1012, 5, 1)]
    assert (report.seconds["paused"], report.seconds["restart"]) == (1000, 4)
    assert not (report.faults or report.changes)


def losses(time, first, means, *where):
    fields = {"steps": list(range(first, first + len(means))), "means": means, "highest": means}
    return event(time, "losses", *where, first_step=first, **fields)


SPIKE = {"cause": "spike", "from_step": 10, "to_step": 6, "skip": 2, "detail": "<b>a spike</b>", "rank": None}
BEFORE_SPIKE = [
    *(event(0, "job_started"), *assigned(1, 0, "ab"), event(2, "began"), steps(3, 1, 1), steps(12, 10, 9)),
    *(losses(12, 1, [8, 7, 6, 5, 4, 3, 2, 2, 50, None]), event(11, "skipped", step=8, count=5, rank=0)),
]


def test_a_rollback_has_its_cost_its_abandoned_losses_and_its_skip_and_is_no_fault():
    skip = {"step": 6, "count": 2, "epoch": 0, "batch": 6}
    data = data_from(
        [
            *(*BEFORE_SPIKE, *on_each("ab", 12.5, "rolled_back", **SPIKE), *assigned(13, 1, "ab")),
            *(event(14, "resumed", "a", 1, step=5), steps(16, 6, 1, "a", 1), steps(20, 10, 4, "a", 1)),
            *(event(16, "skipped", node, 1, rank=rank, samples=[rank], **skip) for rank, node in enumerate("ab")),
            losses(20, 6, [3, 2.5, 2, 1.5, 1], "a", 1),
            event(20, "job_ended", "a", 1, exit_code=0, summary="finished."),
        ]
    )
    report = data.report
    ((rollback,), (skipped,)) = report.rollbacks, report.skips
    assert (rollback.cost, rollback.restart, rollback.redone, report.seconds["kept"]) == (8, 3, 5, 10)
    assert [(each.step, each.mean) for each in rollback.losses] == [(7, 2), (8, 2), (9, 50), (10, None)]
    assert [each.mean for each in report.losses] == [8, 7, 6, 5, 4, 3, 2.5, 2, 1.5, 1]
    assert (skipped.step, skipped.count, skipped.samples) == (6, 2, [0, 1])
    assert not (report.faults or report.requested_restarts)
    assert phrases.summary(data.totals)[0] == "1 rollback cost 8.00 s."
    html = page.render(data, False)
    assert html.count('href="#rollback-1"') == 2 and "Back from step 10 to step 6, to skip 2 batches: &lt;b&gt;" in html
    assert re.search(r'<path d="M[^"]+" class="abandoned">.*<path d="M[^"]+" class="not-finite">', html)


def test_rollbacks_of_a_stopped_job_abandon_the_steps_of_the_launch_before():
    report = report_from(
        [
            *(*BEFORE_SPIKE, event(13, "job_ended", exit_code=75, summary="stopped.")),
            *(event(100, "job_started"), started(101, 0), event(102, "rolled_back", **SPIKE | {"cause": "manual"})),
            event(102, "rolled_back", **SPIKE | {"cause": "manual", "from_step": 6, "to_step": 5}),
            *(event(102, "resumed", step=5), steps(104, 6, 1), losses(104, 6, [1])),
        ]
    )
    assert [(each.launch, each.redone, len(each.losses)) for each in report.rollbacks] == [(0, 5, 4), (0, 0, 1)]
    assert [each.mean for each in report.losses] == [8, 7, 6, 5, 4, 1] and not report.skips


@pytest.mark.parametrize("means", [[None], [0.0], [-3.0, -3.0], [1e308, -1e308, 1e-300], [float("nan"), 3e38, -3e38]])
def test_any_losses_can_be_drawn(means, capsys):
    data = data_from([event(0, "job_started"), started(1, 0), losses(2, 1, means), event(3, "rolled_back", **SPIKE)])
    assert not re.search(r"\b(nan|inf)\b", page.render(data, False))
    plain_text.show(data.report, data.totals, False, console_for())
    assert "^ went back to here" in capsys.readouterr().out


def test_a_long_curve_keeps_its_mean_and_its_highest_loss_in_few_points():
    curve = Curve()
    curve.extend(Point(step, step, *[100.0 if step == 77 else 1.0] * 2) for step in range(1, 20_001))
    assert len(curve.points) <= 2048 and max(each.highest for each in curve.points) == 100
    assert sum((each.step - each.first_step + 1) * each.mean for each in curve.points) == pytest.approx(20_099)
