"""How nodes agree, with no training job: the pure decisions, and simulated launchers on a real store."""

import contextlib
import importlib
import json
import math
import random
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from ft_supervisor.policy.blame import Error, Evidence
from ft_supervisor.policy.hangs import Deadline, Watched
from ft_supervisor.policy.ledger import Ledger
from ft_supervisor.policy.muster import Patience, Ready, muster
from ft_supervisor.policy.orders import (
    PROTOCOL,
    Admit,
    Call,
    Card,
    CarryOn,
    End,
    Entry,
    Found,
    GiveWay,
    Leave,
    Lose,
    Terms,
)
from ft_supervisor.policy.restarts import Budget
from ft_supervisor.policy.review import Clocks, Report, Review, Rules
from ft_supervisor.policy.sight import Collective, Sight, Thread
from ft_supervisor.policy.vigil import Beat, Vigil
from ft_supervisor.team import c10d, many, wire
from ft_supervisor.team.presence import terms_in
from ft_worker.protocol import exit_codes
from ft_worker.protocol.slot import OpenSection, Reading

LOST_PEER = Error("RuntimeError", "Connection closed by peer", "train.py:9", "", 1.0, 1)
WAITING = Sight(pending=(Collective("gloo:all_reduce", "0", 7, ""),))
PATIENT = Patience(join=600.0)
LENIENT = Rules(Budget(999))


class Log:
    """A job of one rank a node. Its ledger is given the orders, and `copy` reads them as another node would."""

    def __init__(self, least, most, first="a"):
        self._found, self._entries = Found(Terms(PROTOCOL, "1.0", least, most), Card(first, first, 1)), []
        self.ledger = Ledger(self._found, 1)

    def write(self, order):
        if order is not None:
            self._entries.append(wire.encode(Entry("a", order)))
            self.ledger.apply(order)
        return order

    def copy(self):
        ledger = Ledger(self._found, 1)
        for entry in self._entries:
            ledger.apply(wire.decode(entry, Entry).order)
        return ledger

    def admit(self, *names):
        self.write(Admit([Card(each, each, 1) for each in names], self.ledger.tickets + len(names), []))

    def muster(self, patience=PATIENT, waited=0.0, ailing=()):
        answers = {each: Ready(1, f"{each} ails" if each in ailing else None) for each in self.ledger.participants}
        return self.write(muster(self.ledger, answers, patience, waited, waited))

    def review(self, before=None, rules=LENIENT, now=10.0, **reports):
        """A node's report is given as the fields of `report`."""
        ledger = self.ledger
        answers = {each: report(each, ledger.seat_of(each), **reports.get(each, {})) for each in ledger.participants}
        return self.write(Review(ledger, answers, before, rules, now).outcome())

    @property
    def seats(self):
        return [each.id for each in self.ledger.seats]


def report(node, rank, status=None, error=None, sight=None, **fields):
    state = "running" if status is None else "failed" if status else "finished"
    return Report([Evidence(rank, 100 + rank, status, error, sight=sight, node=node)], state, 10.0, 10.0, **fields)


def running(names, least, most):
    log = Log(least, most, names[0])
    log.admit(*names[1:])
    log.muster()
    return log


def beating(rank, last, **fields):
    return Clocks(
        [Watched(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])], [], 0
    )


def test_only_the_first_start_waits_out_a_last_call():
    log, patience = Log(1, 3), Patience(join=600.0, last_call=30.0)
    log.admit("b")
    assert log.muster(patience, waited=29.0) is None
    assert log.muster(patience, waited=30.0).seats == ["a", "b"]
    log.write(Lose(["b"], [], []))
    assert log.review().why == "lost"
    assert log.muster(patience).seats == ["a"]


@pytest.mark.parametrize(("ailing", "exit_code"), [("", exit_codes.STOPPED), ("a", exit_codes.HOPELESS)])
def test_a_job_with_too_few_fit_nodes_waits_and_then_ends(ailing, exit_code):
    log = Log(2, 2)
    assert log.muster(waited=599.0, ailing=ailing) is None
    assert log.muster(waited=600.0, ailing=ailing).exit_code == exit_code


def test_a_spare_takes_the_lost_chairs_seat_and_nobody_else_moves():
    log = running("abcd", 3, 3)
    assert (log.ledger.spares, log.ledger.call) == (["d"], None)
    log.write(Lose(["a"], [], []))
    assert (log.ledger.chair, log.review().why) == ("b", "lost")
    assert log.muster().seats == ["d", "b", "c"]


def test_a_node_that_is_the_culprit_again_and_again_gives_way_to_a_spare():
    log, seats = running("abc", 2, 2), []
    for _ in range(3):
        log.review(a={"status": -9})
        seats.append(log.muster().seats)
    assert (seats, log.ledger.spares) == ([None, None, ["c", "b"]], ["a"])


@pytest.mark.parametrize(("least", "why"), [(1, "change"), (2, "stop")])
def test_a_node_leaves_alone_only_if_enough_remain(least, why):
    log = running("ab", least, 2)
    log.write(Leave("b", signal.SIGTERM))
    assert log.review().why == why
    assert isinstance(log.muster(), End) == (why == "stop")


def test_static_nodes_sit_by_their_numbers_and_two_with_one_number_are_refused():
    def outcome(*numbers):
        log = Log(3, 3)
        log.write(Admit([Card(f"n{n}", f"n{n}", 1, node_rank=each) for n, each in enumerate(numbers)], 2, []))
        return log.muster(Patience(join=600.0, twins=10.0), waited=10.0)

    assert outcome(2, 1).seats == ["a", "n1", "n0"]
    assert "n0 and n1 both have --node-rank 1" in outcome(1, 1).summary


def test_a_newcomer_waits_for_a_step_boundary_where_all_nodes_can_save():
    log = running("a", 1, 2)
    log.admit("b")
    assert log.review(a={"can_wrap_up": True}) == CarryOn(change="wrap_up")
    assert log.review(a={"status": exit_codes.STOPPED, "stop": (signal.SIGTERM, 0)}).why == "change"
    assert log.muster().seats == ["a", "b"]


def test_a_rank_that_lost_its_peer_is_not_convicted_before_the_other_nodes_have_spoken():
    log, victim = running("abc", 3, 3), {"status": 1, "error": LOST_PEER}
    again = log.review(a=victim)
    assert again.pause > 0
    verdict = log.review(again, a=victim, c={"status": -9})
    assert (verdict.node, verdict.fault.culprit.rank, verdict.others) == ("c", 2, [(0, 1)])


def test_ranks_that_fail_with_a_lost_node_cost_no_restart():
    log = running("ab", 1, 2)
    log.write(Lose(["b"], [], []))
    assert log.review(a={"status": 1, "error": LOST_PEER}).why == "lost"
    assert not log.ledger.history


def test_all_nodes_draw_on_one_restart_budget():
    log, rules = running("abc", 3, 3), Rules(Budget(2))
    for node in "abc":
        log.review(rules=rules, **{node: {"status": -9}})
        outcome = log.muster()
    assert (outcome.exit_code, log.ledger.attempt) == (exit_codes.OUT_OF_RESTARTS, 2)


def test_a_hang_is_blamed_on_the_node_that_the_overdue_one_waits_for():
    log, reports = running("ab", 2, 2), {"a": {"clocks": beating(0, 5.0)}, "b": {"clocks": beating(1, 6.0)}}
    again = log.review(**reports)
    assert again.is_thorough
    verdict = log.review(again, a={**reports["a"], "sight": WAITING}, b=reports["b"])
    assert (verdict.node, verdict.fault.cause, verdict.fault.is_certain) == ("b", "hang", True)


def test_a_long_section_on_one_node_excuses_the_silence_of_another():
    saving = beating(1, 5.0, sections=(OpenSection("save", 5.0, 60.0),))
    assert running("ab", 2, 2).review(a={"clocks": beating(0, 5.0)}, b={"clocks": saving}) == CarryOn(quiet_for=55.0)


def test_a_job_is_idle_only_once_every_node_is():
    a, b = ({"clocks": Clocks([], [Deadline(rank, "idle", since, 5.0)], 0)} for rank, since in enumerate([1.0, 9.0]))
    assert running("ab", 2, 2).review(a=a, b=b) == CarryOn(quiet_for=4.0)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_befalls_a_job_its_seats_and_restarts_stay_right(seed):
    dice, kills = random.Random(seed), 0
    least = dice.randint(1, 3)
    log = Log(least, most := least + dice.randint(0, 3))
    ledger = log.ledger
    for turn in range(150):
        node, staying = dice.choice([*ledger.nodes]), ledger.nodes.keys() - {*ledger.leaving, *ledger.benched}
        event = dice.choice(["admit", "admit", "lose", "leave", "give way", "call", "meet", "meet", "meet"])
        if event == "admit":
            log.admit(f"n{turn}")
        elif event == "lose" and len(ledger.nodes) > 1 and (not ledger.leaving or len(staying - {node}) >= least):
            log.write(Lose([node], [], []))
        elif event == "leave" and len(staying) > least:
            log.write(Leave(node, signal.SIGTERM))
        elif event in ("give way", "call"):
            log.write(Call("failure") if event == "call" else GiveWay(node, "it is slow"))
        elif event == "meet" and ledger.call:
            is_killed = ledger.call == "failure" and not ledger.lost and not ledger.leaving
            log.review(**{dice.choice(ledger.participants): {"status": -9}} if is_killed else {})
            kills += is_killed
        elif event == "meet" and not ledger.is_running:
            before, ailing = log.seats, [node] * (dice.random() < 0.2)
            fit = ledger.nodes.keys() - {*ledger.leaving, *ailing}
            kept = [each for each in before if each in fit and each not in ledger.shunned]
            assert bool(log.muster(ailing=ailing)) == (len(fit) >= least)
            if ledger.is_running:
                assert len(log.seats) == len(fit.intersection(log.seats)) == min(len(fit), most)
                assert [each for each in log.seats if each in kept] == kept
                assert len(log.seats) < len(before) or all(log.seats.index(each) == before.index(each) for each in kept)
        assert len(ledger.history) == kills
        assert ledger.chair == next(iter(ledger.participants), None)
    assert ledger.attempt > 0 and not ledger.is_ending
    assert vars(log.copy()) == vars(ledger)


def test_a_node_is_late_and_then_silent_once_its_beat_stands_still():
    vigil, states = Vigil(5.0), []
    for count in range(11):
        vigil.note({"lives": Beat(count), "died": Beat(7), "left": Beat(7, is_gone=True)}, 100 + count / 2)
        states.append((vigil.is_late("died"), vigil.is_silent("died")))
    assert states == [(False, False)] * 2 + [(True, False)] * 8 + [(True, True)]
    assert not vigil.is_late("lives")
    assert vigil.is_gone("left") and not vigil.is_silent("left")


@pytest.mark.parametrize("seed", range(10))
def test_silence_takes_a_whole_timeout_and_several_readings_however_long_the_reader_was_away(seed):
    dice, vigil, now, count, alike = random.Random(seed), Vigil(5.0), 0.0, 0, []
    for _ in range(200):
        now += dice.choice([0.05, 0.5, 0.5, 1.0, 3600.0])
        if dice.random() < 0.1:
            count, alike = count + 1, []
        vigil.note({"a": Beat(count)}, now)
        alike.append(now)
        assert not vigil.is_silent("a") or (len(alike) > 5 and now - alike[0] >= 5.0 - 1e-6)


def test_a_report_arrives_whole_with_its_times_on_the_readers_clock():
    def at(now):
        sight = Sight((Thread("main", (("caf\udce9.py", 3, "train"),)),))
        clocks = Clocks([], [Deadline(0, "idle", now - 2, math.inf)], 0.0)
        return Report([Evidence(0, 1, sight=sight, ended_at=now - 1)], "running", now, now + 1, clocks=clocks)

    assert wire.decode(wire.encode(at(50.0), 50.0), Report, 9000.0) == at(9000.0)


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
    for kind, moment in (Entry, None), (Report, 5.0):
        with pytest.raises(ValueError):
            wire.decode(data, kind, moment)
    assert terms_in(data, "order") is None


def become_a_later_release():
    many.PROTOCOL += 1


@pytest.fixture(scope="module")
def scale():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
        yield importlib.import_module("scale")


@pytest.fixture
def store(scale):
    with scale.c10d_store() as rendezvous:
        yield replace(rendezvous, node_timeout=30.0)  # so that a busy machine loses no node


@pytest.fixture
def make_crowd(scale, store):
    with contextlib.ExitStack() as stack:
        yield lambda prepare=None: stack.enter_context(scale.crowds_in(1, prepare))[0]


@pytest.mark.parametrize("nodes", [2, 4, 12])
def test_a_restart_costs_each_node_a_fixed_number_of_store_operations(store, make_crowd, nodes):
    crowd, restarts = make_crowd(), 3
    crowd.add([f"n{number}" for number in range(nodes)], replace(store, least=nodes, most=nodes))
    (first,) = crowd.wait_for(0)
    crowd.take_tally()
    for attempt in range(restarts):
        crowd.kill_ranks([first.seats[attempt % nodes]], attempt)
        assert crowd.wait_for(attempt + 1) == {(attempt + 1, attempt + 1, first.seats)}
    # Each node reads three orders, and writes and deletes two answers. Its last deletion may be still to come.
    # Besides, three orders are proposed, and the chair reads the others' answers twice.
    tally = crowd.take_tally()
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
    (crowd := make_crowd(time_out_twice)).add(["a", "b"], replace(store, least=2, most=2))
    (view,) = crowd.wait_for(0)
    assert sorted(view.seats) == ["a", "b"]


def test_a_node_of_an_incompatible_release_is_told_so_and_the_job_goes_on(store, make_crowd):
    members, stranger, store = make_crowd(), make_crowd(become_a_later_release), replace(store, least=2, most=2)
    members.add(["a", "b"], store)
    (first,) = members.wait_for(0)
    stranger.add(["c"], store)
    (ending,) = stranger.wait_for(0)
    assert ending.startswith("c: exit 2: the nodes disagree: this node runs ft-supervisor")
    members.kill_ranks(["b"], 0)
    assert members.wait_for(1) == {(1, 1, first.seats)}


def test_a_node_that_cannot_read_the_jobs_orders_is_told_its_release(store, make_crowd):
    terms = {"protocol": PROTOCOL + 1, "release": "99.0", "least": 1, "most": 1}
    c10d.C10dStore(*store.endpoints[0]).put("/ft/'none'/order/1", json.dumps({"order": {"terms": terms}}).encode())
    (crowd := make_crowd()).add(["a"], store)
    (ending,) = crowd.wait_for(0)
    assert ending.startswith("a: exit 2: the nodes disagree") and "cannot work with the job's 99.0" in ending
