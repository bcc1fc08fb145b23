"""A seeded mix of every kind of fault, one after another and during recoveries, and then an audit of the job."""

import contextlib
import functools
import itertools
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.audited_trial import ScheduledTrial
from benchmarks.recorder import Measures, Options, Recorder
from benchmarks.results import Results
from benchmarks.tables import Table, markdown
from ft_supervisor.control import actions
from ft_supervisor.control.client import ControlClient
from ft_supervisor.errors import BadInput
from support.runner import ask_each, signal_each


class Case(NamedTuple):
    name: str
    nodes: int
    faults: int
    # No launcher is ended, and in the second half no fork from after the set-up, so that a leak in either can be seen.
    keeps_launchers: bool


_CASES = (
    Case("Three nodes", nodes=3, faults=450, keeps_launchers=False),
    Case("One launcher", nodes=1, faults=550, keeps_launchers=True),
)
_RANKS = 3
_LIMITS = ("--ft-rank-heartbeat-timeout=2", "--ft-freeze-timeout=1", "--ft-node-timeout=2", "--shutdown-timeout=10")
_READINGS = 12
_MOST_GROWTH = 1.02  # of a fork's memory
_FORKS = "MB of the largest fork from after the set-up"
# Faults that `ftctl inject` causes, with their weights.
_FATAL = {"exception": 6, "exit": 6, "sleep": 1, "busy-loop": 1, "hold-gil": 1, "skip-collective": 1}
_SURVIVED = {"failed-write": 2, "damaged-checkpoint": 2, "slowdown": 1}


class NotCaused(Exception):
    """The fault could not be caused, and does not count."""


class FaultMix:
    """Each private method causes a fault. It returns False if the job is meant to go on with the same ranks."""

    def __init__(self, trial: ScheduledTrial, rng: random.Random) -> None:
        self._trial, self._rng = trial, rng
        self.ranks: list[psutil.Process] = []

    def kinds(self, case: Case, spares_forks: bool) -> dict[str, tuple[int, Callable[[], bool | None]]]:
        """Return each kind with its weight. Those that cost seconds are rarer."""
        signals = {"kill": (20, signal.SIGKILL), "segfault": (4, signal.SIGSEGV), "freeze": (3, signal.SIGSTOP)}
        kinds = {name: (weight, functools.partial(self._signal_rank, how)) for name, (weight, how) in signals.items()}
        kinds |= {
            name: (weight, functools.partial(self._inject, name)) for name, weight in (_FATAL | _SURVIVED).items()
        }
        kinds |= {
            "kill during a save": (6, functools.partial(self._inject, "kill", during="save")),
            "kill all ranks": (6, lambda: signal_each(self.ranks, signal.SIGKILL)),
            "kill a loader worker": (3, self._kill_loader_worker),
        }
        if not spares_forks:
            kinds |= {
                "kill during a recovery": (20, self._kill_twice),
                "kill a standby, a fork or the template, and a rank": (2, self._kill_helper),
            }
        if not case.keeps_launchers:
            kinds |= {
                "SIGKILL to a launcher": (2, self._kill_guard_or_launcher),
                "SIGKILL to a launcher during a recovery": (1, self._kill_node_in_recovery),
                "SIGTERM to a launcher": (1, lambda: signal_each(self._any_node()[:1], signal.SIGTERM)),
            }
        if not case.keeps_launchers and case.nodes > 1:
            kinds["freeze a node"] = 2, self._freeze_node
        return kinds

    def _any_node(self) -> list[psutil.Process]:
        """Return a random node's guard, its launcher, and then all under them."""
        with contextlib.suppress(psutil.NoSuchProcess):
            guard = psutil.Process(self._rng.choice(self._trial.nodes).process.pid)
            return [guard, *guard.children(recursive=True)]
        return []

    def _signal_rank(self, number: int) -> None:
        signal_each([self._rng.choice(self.ranks)], number)

    def _inject(self, kind: str, **fields: str) -> bool:
        fields["rank"] = str(self._rng.randrange(len(self.ranks)))
        fields |= {"seconds": "0.2"} if kind == "slowdown" else {}
        try:
            actions.inject(ControlClient(self._trial.folder / "logs"), kind, fields, timeout=5)
        except BadInput as error:  # as when there is no checkpoint to damage yet
            raise NotCaused from error
        return kind not in _SURVIVED

    def _kill_twice(self) -> None:
        """The second kill takes any process that is a rank by then, or is about to be."""
        self._signal_rank(signal.SIGKILL)
        time.sleep(self._rng.uniform(0, 0.3))
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            children = sorted(self._any_node()[1].children(), key=lambda each: each.create_time())
            self._rng.choice(children[2:]).kill()

    def _kill_loader_worker(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            signal_each(self._rng.choice(self.ranks).children(), signal.SIGKILL)

    def _kill_helper(self) -> None:
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            self._rng.choice([each for each in self._any_node()[1].children() if each not in self.ranks]).kill()
        self._signal_rank(signal.SIGKILL)

    def _kill_guard_or_launcher(self) -> None:
        signal_each([self._rng.choice(self._any_node()[:2])], signal.SIGKILL)

    def _kill_node_in_recovery(self) -> None:
        self._signal_rank(signal.SIGKILL)
        time.sleep(self._rng.uniform(0, 0.2))
        signal_each(self._any_node(), signal.SIGKILL)

    def _freeze_node(self) -> bool:
        """It stays frozen for long enough to be taken for lost, or nearly."""
        signal_each(processes := self._any_node(), signal.SIGSTOP)
        time.sleep(self._rng.uniform(1.5, 4))
        signal_each(processes, signal.SIGCONT)
        return False


def soak(options: Options, recorder: Recorder) -> None:
    for case in _CASES:
        if options.selects(case.name):
            count = options.faults or options.size(case.faults, smoke=12)
            _run_case(case._replace(faults=count), random.Random(options.seed), recorder)


def _run_case(case: Case, rng: random.Random, recorder: Recorder) -> None:
    with ScheduledTrial(case.nodes, _RANKS, ["--save-every=7"]) as trial:
        trial.start(*_LIMITS, step_time=0.01)
        mix, caused, failed_attempt = FaultMix(trial, rng), Counter[str](), None
        readings = {case.faults * (each + 1) // _READINGS for each in range(_READINGS)} - {0}
        while True:
            attempt, mix.ranks = trial.train_for(rng.randint(1, 8), after=failed_attempt)
            done = caused.total()
            if done in readings:
                readings.remove(done)
                held = _resources(trial) | _forks(trial, mix.ranks) if case.keeps_launchers else {}
                recorder.add(case.name, {"faults": done} | held)
            if done == case.faults:
                break
            time.sleep(rng.uniform(0, 0.02))
            kinds = mix.kinds(case, spares_forks=case.keeps_launchers and done >= case.faults // 2)
            (name,), failed_attempt = rng.choices(list(kinds), [weight for weight, _ in kinds.values()]), None
            with open(trial.folder / "faults.txt", "a") as log, contextlib.suppress(NotCaused):
                print(time.time(), name, file=log, flush=True)
                failed_attempt = None if kinds[name][1]() is False else attempt
                caused[name] += 1
        violations = trial.finish_and_audit()
        starts = [each.get("is_after_setup", False) for each in trial.events("attempt_started")]
    in_a_row = max((len(list(group)) for is_fork, group in itertools.groupby(starts) if is_fork), default=0)
    recorder.add(case.name, {"starts": len(starts), "from forks": sum(starts), "in a row": in_a_row})
    if case.keeps_launchers:
        recorder.check(2 * sum(starts) >= len(starts), f"{case.name}: most attempts did not start from forks")
        _check_forks(recorder.samples[case.name], recorder)
    recorder.add(case.name, {"kinds": len(caused), "relaunches": trial.relaunches, "violations": len(violations)})
    recorder.check(not violations, f"{case.name}: {'; '.join(violations[:20])}")


def _resources(trial: ScheduledTrial) -> Measures:
    """Return what the first node's launcher holds."""
    (launcher,) = psutil.Process(trial.nodes[0].process.pid).children()
    shared = 0
    for path in Path(f"/proc/{launcher.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            shared += path.stat().st_blocks * 512 * os.readlink(path).startswith(("/dev/shm", "/memfd"))
    return {
        "MB of memory": launcher.memory_info().rss / 2**20,
        "MB of shared memory": shared / 2**20,
        "descriptors": launcher.num_fds(),
        "threads": launcher.num_threads(),
    }


def _forks(trial: ScheduledTrial, ranks: list[psutil.Process]) -> Measures:
    """They are the processes that have the file which the set-up opens, and are neither ranks nor loader workers."""

    def is_fork(process: psutil.Process) -> bool:
        is_training = process in ranks or process.parent() in ranks
        return not is_training and any(each.path.endswith("/history.jsonl") for each in process.open_files())

    forks = [process for process, answer in ask_each(trial.processes(), is_fork).items() if answer]
    return {
        _FORKS: max(ask_each(forks, lambda each: each.memory_info().rss).values(), default=0) / 2**20,
        "descriptors of such a fork": max(ask_each(forks, psutil.Process.num_fds).values(), default=0),
        "forks, with their standbys": len(forks),
    }


def _check_forks(samples: dict[str, list[float]], recorder: Recorder) -> None:
    """A reading may come just after a fault that has ended the forks, or while a standby is being forked."""
    sizes, counts = list(filter(None, samples[_FORKS])), samples["forks, with their standbys"]
    recorder.check(len(sizes) > 1, "there were no forks to measure")
    recorder.check(not sizes or sizes[-1] <= sizes[0] * _MOST_GROWTH, f"the forks have grown: {sizes} MB")
    recorder.check(min(counts[-3:]) <= 2 * _RANKS, f"forks have piled up, beyond two for each rank: {counts}")


def _table(results: Results) -> str:
    totals = {"faults": "Faults", "kinds": "Kinds of fault", "relaunches": "Launchers started again"}
    totals |= {"starts": "Starts of a node's ranks", "from forks": "From after the set-up", "in a row": "Most in a row"}
    totals |= {"violations": "Violations"}
    cases = results.rows("soak")
    rows = [[name, *(f"{samples[each][-1]:g}" for each in totals)] for name, samples in cases.items()]
    text = markdown(["Job", *totals.values()], rows)
    for samples in cases.values():
        if resources := [each for each in samples if each not in totals]:
            shown = (0, len(samples["faults"]) // 2, -1)
            head = [f"After {samples['faults'][index]:g} faults" for index in shown]
            rows = [[each[0].upper() + each[1:], *(f"{samples[each][i]:.4g}" for i in shown)] for each in resources]
            text += "\n\n" + markdown(["What the one launcher and its forks hold", *head], rows)
    return text


PARTS = {"soak": soak}
TABLES = {"soak": Table(["soak"], _table)}
