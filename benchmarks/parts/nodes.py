"""What a fault costs a job of several nodes. The nodes are real launchers on this machine, with one CPU rank each."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable

from benchmarks import history
from benchmarks.audited_trial import SAMPLES, SCRIPT, AuditedTrial
from benchmarks.recorder import Measures, Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import RUN, TORCHRUN, UNCHANGED, Setup
from benchmarks.tables import Table, cell, markdown
from jobs.ports import free_ports
from support.harness import LAUNCHER
from support.nodes import Network
from support.runner import kill_together, signal_each

_NODES = (2, 4)
_SYSTEMS = (UNCHANGED, RUN, TORCHRUN)
_KILLS_IN_A_JOB = 2
_LOSSES = ("killed", "frozen", "partitioned")


def kills(options: Options, recorder: Recorder) -> None:
    """Kill the last rank of a job with a fixed number of nodes."""
    for count in options.sizes(_NODES):
        for system in options.among(_SYSTEMS) * options.rounds:
            with recorder.trial(system, Setup(count, "kill", _KILLS_IN_A_JOB, nodes=count), f"kill {count}") as trial:
                for _ in range(_KILLS_IN_A_JOB):
                    trial.train_for(60)
                    recovery = trial.break_and_recover(count)
                    recorder.add(system.name, {f"kill {count}": recovery.full_step.at - recovery.fault_at})


def rejoin(options: Options, recorder: Recorder) -> None:
    """Lose the second node of `--nnodes 1:2`, with default settings, and bring it back once the job has gone on."""
    for loss in list(filter(options.selects, _LOSSES)) * options.rounds:
        if loss == "partitioned" and (reason := Network.why_unavailable()):
            print(f"{loss}: skipped, since {reason}", file=sys.stderr)
            continue
        with Network() if loss == "partitioned" else contextlib.nullcontext() as network, AuditedTrial() as trial:
            measures = _lose_and_return(trial, loss, network)
        recorder.add(loss, measures)
        recorder.check(not measures["wrong epochs"], f"with a {loss} node, an epoch has lost or repeated samples")


def _lose_and_return(trial: AuditedTrial, loss: str, network: Network | None) -> Measures:
    addresses = Network.ADDRESSES if network else ["127.0.0.1"] * 2
    flags = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint={addresses[0]}:{free_ports(1)[0]}"]
    flags += ["--rdzv-id=benchmark"]

    def launch(node: int) -> None:
        runner = trial.new_runner(OMP_NUM_THREADS="1")
        if network:
            network.place(runner, node)
        own = f"--rdzv-conf=is_host={int(node == 0)}", f"--local-addr={addresses[node]}"
        runner.execute(*LAUNCHER, *flags, *own, SCRIPT, f"--samples={SAMPLES}", "--sleep=0.02", "--gather-samples")

    def first_step(is_wanted: Callable[[history.Row], bool]) -> history.Row:
        def wanted() -> list[history.Row]:
            return [each for each in trial.history() if each["kind"] == "step" and is_wanted(each)]

        return trial.wait_for(wanted, interval=0.1)[0]

    launch(0)
    launch(1)
    both = first_step(lambda each: each["size"] == 2)
    first_step(lambda each: each["step"] >= both["step"] + 40)
    victims = trial.runners[1].processes()
    lose, bring_back = {
        "killed": (lambda: kill_together(victims), lambda: launch(1)),
        "frozen": (lambda: signal_each(victims, signal.SIGSTOP), lambda: signal_each(victims[::-1], signal.SIGCONT)),
        "partitioned": (lambda: network.cut(), lambda: network.reconnect()),
    }[loss]
    lost_at = time.monotonic()
    lose()
    alone = first_step(lambda each: each["at"] > lost_at and each["size"] == 1)
    returned_at = time.monotonic()
    bring_back()
    back = first_step(lambda each: each["attempt"] > alone["attempt"] and each["size"] == 2)
    later = first_step(lambda each: each["at"] > back["at"] and each["epoch"] > back["epoch"])
    wrong = list(history.wrong_epochs_at_any_size(trial.history(), later["epoch"], SAMPLES))
    return {"goes on": alone["at"] - lost_at, "rejoins": back["at"] - returned_at, "wrong epochs": len(wrong)}


def _kills_table(results: Results) -> str:
    names = [each.name for each in _SYSTEMS]
    rows = [[str(count), *(cell(results, "nodes-kills", name, f"kill {count}") for name in names)] for count in _NODES]
    return markdown(["Nodes", *(f"{name}, s" for name in names)], rows)


def _rejoin_table(results: Results) -> str:
    def row(loss: str) -> list[str]:
        wrong = results.samples("nodes-rejoin", loss, "wrong epochs")
        times = [cell(results, "nodes-rejoin", loss, measure) for measure in ("goes on", "rejoins")]
        return [loss.capitalize(), *times, f"{wrong.count(0)} of {len(wrong)}"]

    head = ["The node is", "The job goes on, s", "The node is back in it, s", "Jobs that saw each sample once"]
    return markdown(head, map(row, _LOSSES))


PARTS = {"nodes-kills": kills, "nodes-rejoin": rejoin}
TABLES = {"nodes": Table(["nodes-kills"], _kills_table), "rejoin": Table(["nodes-rejoin"], _rejoin_table)}
