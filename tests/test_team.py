"""How nodes agree, with no training job: the pure decisions, and simulated launchers on a real store."""

import contextlib
import json
import math
import random
import signal
from dataclasses import replace

import pytest

from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport, NodeTimers
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.attribution import Collective, Evidence, RankError, StackSample, ThreadStack
from ft_supervisor.policy.hangs import Deadline, MonitoredRank
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.node_failures import KeepAlive, NodeFailureDetector
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.updates import (
    PROTOCOL,
    AdmitNodes,
    CordonNode,
    CreateJob,
    JobEnd,
    JobTerms,
    KeepRunning,
    LeaveJob,
    LogEntry,
    NodeDesc,
    RemoveNodes,
    RequestAnalysis,
)
from ft_supervisor.rendezvous import codec, multi_node
from ft_supervisor.rendezvous import store as c10d
from ft_supervisor.rendezvous.membership import terms_in
from ft_worker.protocol import exit_codes
from ft_worker.protocol.slot import OpenSection, Reading
from support.simulated_launchers import c10d_store, launcher_groups

LOST_PEER = RankError("RuntimeError", "Connection closed by peer", "train.py:9", "", 1.0, 1)
WAITING = StackSample(pending=(Collective("gloo:all_reduce", "0", 7, ""),))
PATIENT = JoinTimeouts(join=600.0)
LENIENT = AnalysisRules(RestartBudget(999))


class Log:
    """A job of one rank a node. Its ledger is given the orders, and `copy` reads them as another node would."""

    def __init__(self, min_nodes, max_nodes, first="a"):
        self._found, self._entries = (
            CreateJob(JobTerms(PROTOCOL, "1.0", min_nodes, max_nodes), NodeDesc(first, first, 1)),
            [],
        )
        self.job_state = JobState(self._found, 1)

    def write(self, order):
        if order is not None:
            self._entries.append(codec.encode(LogEntry("a", order)))
            self.job_state.apply(order)
        return order

    def copy(self):
        job_state = JobState(self._found, 1)
        for entry in self._entries:
            job_state.apply(codec.decode(entry, LogEntry).update)
        return job_state

    def admit(self, *names):
        self.write(AdmitNodes([NodeDesc(each, each, 1) for each in names], self.job_state.tickets + len(names), []))

    def assign_ranks(self, patience=PATIENT, waited=0.0, ailing=()):
        answers = {
            each: NodeReady(1, f"{each} ails" if each in ailing else None) for each in self.job_state.participants
        }
        return self.write(assign_ranks(self.job_state, answers, patience, waited, waited))

    def review(self, before=None, rules=LENIENT, now=10.0, **reports):
        """A node's report is given as the fields of `report`."""
        job_state = self.job_state
        answers = {
            each: report(each, job_state.group_rank_of(each), **reports.get(each, {}))
            for each in job_state.participants
        }
        return self.write(FaultAnalysis(job_state, answers, before, rules, now).outcome())

    @property
    def members(self):
        return [each.id for each in self.job_state.members]


def report(node, rank, status=None, error=None, stack_sample=None, **fields):
    state = "running" if status is None else "failed" if status else "finished"
    return NodeReport(
        [Evidence(rank, 100 + rank, status, error, stack_sample=stack_sample, node=node)], state, 10.0, 10.0, **fields
    )


def running(names, min_nodes, max_nodes):
    log = Log(min_nodes, max_nodes, names[0])
    log.admit(*names[1:])
    log.assign_ranks()
    return log


def beating(rank, last, **fields):
    return NodeTimers(
        [MonitoredRank(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])], [], 0
    )


def test_only_the_first_start_waits_out_a_last_call():
    log, patience = Log(1, 3), JoinTimeouts(join=600.0, last_call=30.0)
    log.admit("b")
    assert log.assign_ranks(patience, waited=29.0) is None
    assert log.assign_ranks(patience, waited=30.0).members == ["a", "b"]
    log.write(RemoveNodes(["b"], [], []))
    assert log.review().why == "lost"
    assert log.assign_ranks(patience).members == ["a"]


@pytest.mark.parametrize(("ailing", "exit_code"), [("", exit_codes.STOPPED), ("a", exit_codes.UNRECOVERABLE)])
def test_a_job_with_too_few_fit_nodes_waits_and_then_ends(ailing, exit_code):
    log = Log(2, 2)
    assert log.assign_ranks(waited=599.0, ailing=ailing) is None
    assert log.assign_ranks(waited=600.0, ailing=ailing).exit_code == exit_code


def test_a_spare_takes_the_lost_chairs_seat_and_nobody_else_moves():
    log = running("abcd", 3, 3)
    assert (log.job_state.spares, log.job_state.pending_analysis) == (["d"], None)
    log.write(RemoveNodes(["a"], [], []))
    assert (log.job_state.leader, log.review().why) == ("b", "lost")
    assert log.assign_ranks().members == ["d", "b", "c"]


def test_a_node_that_is_the_culprit_again_and_again_gives_way_to_a_spare():
    log, seats = running("abc", 2, 2), []
    for _ in range(3):
        log.review(a={"status": -9})
        seats.append(log.assign_ranks().members)
    assert (seats, log.job_state.spares) == ([None, None, ["c", "b"]], ["a"])


@pytest.mark.parametrize(("least", "why"), [(1, "change"), (2, "stop")])
def test_a_node_leaves_alone_only_if_enough_remain(min_nodes, why):
    log = running("ab", min_nodes, 2)
    log.write(LeaveJob("b", signal.SIGTERM))
    assert log.review().why == why
    assert isinstance(log.assign_ranks(), JobEnd) == (why == "stop")


def test_static_nodes_sit_by_their_numbers_and_two_with_one_number_are_refused():
    def outcome(*numbers):
        log = Log(3, 3)
        log.write(AdmitNodes([NodeDesc(f"n{n}", f"n{n}", 1, node_rank=each) for n, each in enumerate(numbers)], 2, []))
        return log.assign_ranks(JoinTimeouts(join=600.0, duplicate_rank=10.0), waited=10.0)

    assert outcome(2, 1).members == ["a", "n1", "n0"]
    assert "n0 and n1 both have --node-rank 1" in outcome(1, 1).summary


def test_a_newcomer_waits_for_a_step_boundary_where_all_nodes_can_save():
    log = running("a", 1, 2)
    log.admit("b")
    assert log.review(a={"can_wrap_up": True}) == KeepRunning(reassignment="wrap_up")
    assert log.review(a={"status": exit_codes.STOPPED, "stop": (signal.SIGTERM, 0)}).why == "change"
    assert log.assign_ranks().members == ["a", "b"]


def test_a_rank_that_lost_its_peer_is_not_convicted_before_the_other_nodes_have_spoken():
    log, victim = running("abc", 3, 3), {"status": 1, "error": LOST_PEER}
    again = log.review(a=victim)
    assert again.pause > 0
    result = log.review(again, a=victim, c={"status": -9})
    assert (result.node, result.fault.culprit.rank, result.others) == ("c", 2, [(0, 1)])


def test_ranks_that_fail_with_a_lost_node_cost_no_restart():
    log = running("ab", 1, 2)
    log.write(RemoveNodes(["b"], [], []))
    assert log.review(a={"status": 1, "error": LOST_PEER}).why == "lost"
    assert not log.job_state.history


def test_all_nodes_draw_on_one_restart_budget():
    log, rules = running("abc", 3, 3), AnalysisRules(RestartBudget(2))
    for node in "abc":
        log.review(rules=rules, **{node: {"status": -9}})
        outcome = log.assign_ranks()
    assert (outcome.exit_code, log.job_state.attempt) == (exit_codes.OUT_OF_RESTARTS, 2)


def test_a_hang_is_blamed_on_the_node_that_the_overdue_one_waits_for():
    log, reports = running("ab", 2, 2), {"a": {"clocks": beating(0, 5.0)}, "b": {"clocks": beating(1, 6.0)}}
    again = log.review(**reports)
    assert again.is_thorough
    result = log.review(again, a={**reports["a"], "sight": WAITING}, b=reports["b"])
    assert (result.node, result.fault.cause, result.fault.is_certain) == ("b", "hang", True)


def test_a_long_section_on_one_node_excuses_the_silence_of_another():
    saving = beating(1, 5.0, sections=(OpenSection("save", 5.0, 60.0),))
    assert running("ab", 2, 2).review(a={"clocks": beating(0, 5.0)}, b={"clocks": saving}) == KeepRunning(
        quiet_for=55.0
    )


def test_a_job_is_idle_only_once_every_node_is():
    a, b = (
        {"clocks": NodeTimers([], [Deadline(rank, "idle", since, 5.0)], 0)} for rank, since in enumerate([1.0, 9.0])
    )
    assert running("ab", 2, 2).review(a=a, b=b) == KeepRunning(quiet_for=4.0)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_befalls_a_job_its_seats_and_restarts_stay_right(seed):
    dice, kills = random.Random(seed), 0
    min_nodes = dice.randint(1, 3)
    log = Log(min_nodes, max_nodes := min_nodes + dice.randint(0, 3))
    job_state = log.job_state
    for turn in range(150):
        node, staying = (
            dice.choice([*job_state.nodes]),
            job_state.nodes.keys() - {*job_state.leaving, *job_state.unhealthy},
        )
        event = dice.choice(["admit", "admit", "lose", "leave", "give way", "call", "meet", "meet", "meet"])
        if event == "admit":
            log.admit(f"n{turn}")
        elif (
            event == "lose"
            and len(job_state.nodes) > 1
            and (not job_state.leaving or len(staying - {node}) >= min_nodes)
        ):
            log.write(RemoveNodes([node], [], []))
        elif event == "leave" and len(staying) > min_nodes:
            log.write(LeaveJob(node, signal.SIGTERM))
        elif event in ("give way", "call"):
            log.write(RequestAnalysis("failure") if event == "call" else CordonNode(node, "it is slow"))
        elif event == "meet" and job_state.pending_analysis:
            is_killed = job_state.pending_analysis == "failure" and not job_state.lost and not job_state.leaving
            log.review(**{dice.choice(job_state.participants): {"status": -9}} if is_killed else {})
            kills += is_killed
        elif event == "meet" and not job_state.is_running:
            before, ailing = log.members, [node] * (dice.random() < 0.2)
            fit = job_state.nodes.keys() - {*job_state.leaving, *ailing}
            kept = [each for each in before if each in fit and each not in job_state.cordoned]
            assert bool(log.assign_ranks(ailing=ailing)) == (len(fit) >= min_nodes)
            if job_state.is_running:
                assert len(log.members) == len(fit.intersection(log.members)) == min(len(fit), max_nodes)
                assert [each for each in log.members if each in kept] == kept
                assert len(log.members) < len(before) or all(
                    log.members.index(each) == before.index(each) for each in kept
                )
        assert len(job_state.history) == kills
        assert job_state.leader == next(iter(job_state.participants), None)
    assert job_state.attempt > 0 and not job_state.is_ending
    assert vars(log.copy()) == vars(job_state)


def test_a_node_is_late_and_then_silent_once_its_beat_stands_still():
    vigil, states = NodeFailureDetector(5.0), []
    for count in range(11):
        vigil.note(
            {"lives": KeepAlive(count), "died": KeepAlive(7), "left": KeepAlive(7, is_gone=True)}, 100 + count / 2
        )
        states.append((vigil.is_late("died"), vigil.is_silent("died")))
    assert states == [(False, False)] * 2 + [(True, False)] * 8 + [(True, True)]
    assert not vigil.is_late("lives")
    assert vigil.is_gone("left") and not vigil.is_silent("left")


@pytest.mark.parametrize("seed", range(10))
def test_silence_takes_a_whole_timeout_and_several_readings_however_long_the_reader_was_away(seed):
    dice, vigil, now, count, alike = random.Random(seed), NodeFailureDetector(5.0), 0.0, 0, []
    for _ in range(200):
        now += dice.choice([0.05, 0.5, 0.5, 1.0, 3600.0])
        if dice.random() < 0.1:
            count, alike = count + 1, []
        vigil.note({"a": KeepAlive(count)}, now)
        alike.append(now)
        assert not vigil.is_silent("a") or (len(alike) > 5 and now - alike[0] >= 5.0 - 1e-6)


def test_a_report_arrives_whole_with_its_times_on_the_readers_clock():
    def at(now):
        stack_sample = StackSample((ThreadStack("main", (("caf\udce9.py", 3, "train"),)),))
        clocks = NodeTimers([], [Deadline(0, "idle", now - 2, math.inf)], 0.0)
        return NodeReport(
            [Evidence(0, 1, stack_sample=stack_sample, ended_at=now - 1)], "running", now, now + 1, clocks=clocks
        )

    assert codec.decode(codec.encode(at(50.0), 50.0), NodeReport, 9000.0) == at(9000.0)


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"null", b"[]", b"7", b"\xff\xfe\xfd", b'{"by":"a"', b"\x80\x04K\x01.", b'{"at":"noon"}', b'{"at":[1]}'),
        b'{"by":"a","order":{"type":"Order"}}',
        b'{"by":"a","order":{"type":"Call","why":"whim"}}',
        b'{"by":"a","order":{"type":"Found","terms":{"protocol":"one"}}}',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b'{"at":%d}' % 10**400, id="huge"),
    ],
)
def test_a_malformed_value_is_a_value_error(data):
    for kind, moment in (LogEntry, None), (NodeReport, 5.0):
        with pytest.raises(ValueError):
            codec.decode(data, kind, moment)
    assert terms_in(data, "order") is None


def become_a_later_release():
    multi_node.PROTOCOL += 1


@pytest.fixture
def store():
    with c10d_store() as rendezvous:
        yield replace(rendezvous, node_timeout=30.0)  # so that a busy machine loses no node


@pytest.fixture
def make_crowd(store):
    with contextlib.ExitStack() as stack:
        yield lambda prepare=None: stack.enter_context(launcher_groups(1, prepare))[0]


@pytest.mark.parametrize("nodes", [2, 4, 12])
def test_a_restart_costs_each_node_a_fixed_number_of_store_operations(store, make_crowd, nodes):
    crowd, restarts = make_crowd(), 3
    crowd.add([f"n{number}" for number in range(nodes)], replace(store, min_nodes=nodes, max_nodes=nodes))
    (first,) = crowd.wait_for(0)
    crowd.take_counts()
    for attempt in range(restarts):
        crowd.kill_ranks([first.members[attempt % nodes]], attempt)
        assert crowd.wait_for(attempt + 1) == {(attempt + 1, attempt + 1, first.members)}
    # Each node reads three orders, and writes and deletes two answers. Its last deletion may be still to come.
    # Besides, three orders are proposed, and the chair reads the others' answers twice.
    tally = crowd.take_counts()
    assert tally["meetings", "calls"] == pytest.approx(restarts * (7 * nodes + 5), abs=nodes)
    assert tally["meetings", "keys"] == pytest.approx(restarts * (9 * nodes + 1), abs=nodes)


def time_out_twice():
    plain, failures = c10d.C10dStore.another, [TimeoutError(), TimeoutError()]

    def another(store):
        with contextlib.suppress(IndexError):
            raise failures.pop()
        return plain(store)

    c10d.C10dStore.another = another


def test_a_connection_that_times_out_is_made_again(store, make_crowd):
    (crowd := make_crowd(time_out_twice)).add(["a", "b"], replace(store, min_nodes=2, max_nodes=2))
    (view,) = crowd.wait_for(0)
    assert sorted(view.members) == ["a", "b"]


def test_a_node_of_an_incompatible_release_is_told_so_and_the_job_goes_on(store, make_crowd):
    members, stranger, store = (
        make_crowd(),
        make_crowd(become_a_later_release),
        replace(store, min_nodes=2, max_nodes=2),
    )
    members.add(["a", "b"], store)
    (first,) = members.wait_for(0)
    stranger.add(["c"], store)
    (ending,) = stranger.wait_for(0)
    assert ending.startswith("c: exit 2: the nodes disagree: this node runs ft-supervisor")
    members.kill_ranks(["b"], 0)
    assert members.wait_for(1) == {(1, 1, first.members)}


def test_a_node_that_cannot_read_the_jobs_orders_is_told_its_release(store, make_crowd):
    terms = {"protocol": PROTOCOL + 1, "release": "99.0", "least": 1, "most": 1}
    c10d.C10dStore(*store.endpoints[0]).put("/ft/'none'/order/1", json.dumps({"order": {"terms": terms}}).encode())
    (crowd := make_crowd()).add(["a"], store)
    (ending,) = crowd.wait_for(0)
    assert ending.startswith("a: exit 2: the nodes disagree") and "cannot work with the job's 99.0" in ending
