"""Puts events into words, and prints them. A line says what happened, what it cost and what comes next."""

import os
import signal
import sys
from collections.abc import Callable
from logging import DEBUG, ERROR, INFO, WARNING

from ft_supervisor.events import schema
from ft_supervisor.events.schema import Event, Fault, RankEvidence, Timeout
from ft_supervisor.events.stderr import STDERR
from ft_supervisor.text import count, name_nodes, name_ranks, printable, seconds
from ft_worker.protocol import exit_codes
from ft_worker.protocol.client import CONSOLE_LINES
from ft_worker.protocol.messages import describe_rollback, describe_skip

_GIVING_UP = (exit_codes.OUT_OF_RESTARTS, exit_codes.UNRECOVERABLE)
_SHOWN_NATIVE = 4  # frames. stacks.txt has more


def say(line: str) -> None:
    """Print a line without blocking. Drain `STDERR` before the process exits."""
    STDERR.write(f"ft: {printable(line)}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def handler(least_level: int, shows_echoes: bool = True) -> Callable[[Event], None]:
    """Leave echoes out where all nodes write to one console, as under Slurm, so that each line is shown once."""
    faults: list[Fault] = []  # the first and the last

    def show(event: Event) -> None:
        if isinstance(event, Fault):
            faults[1:] = [event]
        if isinstance(event, schema.JobEnded) and event.exit_code in _GIVING_UP:
            for which, fault in zip(("first", "last"), faults, strict=False):
                say(f"the {which} fault, in attempt {fault.attempt}: {describe_fault(fault)}")
        level, line = describe(event)
        if (level >= least_level and (shows_echoes or not event.is_echo)) or isinstance(event, schema.JobEnded):
            say(line)
            if isinstance(event, Fault | schema.Stall) and (native := _native_frames(event)):
                say(native)

    return show


def describe(event: Event) -> tuple[int, str]:
    """Return the event's log level and its line."""
    match event:
        case schema.JobStarted():
            logs = "" if event.logs == os.devnull else f" Logs: {event.logs}"
            return INFO, f"run {event.run}: starting {count(event.ranks, 'rank')} on {event.node}.{logs}"
        case schema.AttemptStarted() if event.after_fault is not None and not event.expects_resume:
            how = "warm" if event.is_warm else "cold"
            return INFO, f"started the ranks again ({how}) in {seconds(event.after_fault)}.{_restart(event)}"
        case schema.Began() | schema.Resumed() if event.after_fault is not None:
            start, lost = _rank_line(event).removesuffix("."), f"{count(event.steps_lost, 'step')} lost."
            return INFO, f"{start} in {seconds(event.after_fault)}. {lost}{_restart(event)}"
        case schema.Began() | schema.Resumed() if event.steps_lost:
            return INFO, f"{_rank_line(event)} {count(event.steps_lost, 'step')} lost."
        case schema.Began() if event.exact_fit:
            return INFO, f"{_rank_line(event)} {event.exact_fit} resumes bit for bit, from the launcher's own state."
        case schema.Began() | schema.Resumed() | schema.Retuned() | schema.Saved(is_from_launcher=True):
            return INFO, _rank_line(event)
        case schema.SaveFailed():
            return WARNING, event.text
        case schema.Saved():
            return DEBUG, _rank_line(event)
        case Fault():
            return ERROR, describe_fault(event) + _stacks(event) * (event.cause in ("hang", "nccl_error"))
        case schema.Stall():
            return WARNING, describe_stall(event) + _stacks(event)
        case schema.BackingOff():
            left = f"{max(event.limit - event.waited, 0):.0f} s more"
            return WARNING, f"this may be an outage: restarting in {event.seconds:.0f} s, and trying for {left}."
        case schema.Waiting():
            have = f"{event.have} of {count(event.most, 'node')}"
            return INFO, f"waiting at {event.endpoint}: {have}, with {event.least} needed."
        case schema.Joined():
            return INFO, f"{name_nodes(event.nodes)} joined."
        case schema.NodeLost():
            return WARNING, f"lost {name_nodes(event.nodes)}: silent for {seconds(event.limit)}."
        case schema.NodeLeft():
            return INFO, f"{name_nodes(event.nodes)} left."
        case schema.Draining():
            return INFO, f"draining node {event.target}: {event.reason}."
        case schema.Drained():
            return INFO if event.is_complete and not event.hosts_store else WARNING, describe_drain(event)
        case schema.Membership():
            spares = f" Spare: {name_nodes(event.spares)}." * bool(event.spares)
            return INFO, f"{count(event.ranks, 'rank')} on {name_nodes(event.members)}.{spares}"
        case schema.Straggler():
            own, others = (f"{each * 1000:,.0f} ms" for each in (event.busy, event.others_busy))
            times = f"it spends {own} of a step outside collectives, and they {others}"
            return WARNING, f"rank {event.rank} ({event.culprit_node}) holds the others up: {times}."
        case schema.StragglerRecovered():
            return INFO, f"rank {event.rank} ({event.culprit_node}) keeps up again."
        case schema.ServingMetrics():
            return INFO, f"serving metrics on {event.address}, port {event.port}."
        case schema.Injected():
            who = f"node {event.node}" if event.fault == "lost-node" else f"rank {event.rank}"
            when = "" if event.step is None else f" in{' a save after' * bool(event.path)} step {event.step}"
            where = f", in {event.path}" if event.fault == "damaged-checkpoint" else when
            return WARNING, f"injected {event.fault} into {who}{where}."
        case schema.ColdStart():
            return WARNING, f"ranks start cold: {event.reason}."
        case schema.SetupRepeated():
            return WARNING, f"the restart repeats the set-up: {event.reason}."
        case schema.NotPreloaded():
            # The template asks for parts of these that the script does not name.
            package, dot, _ = event.module.partition(".")
            what = f"a part of {package}" if dot and package in ("torch", "ft_worker") else event.module
            return WARNING, f"ranks will import {what} themselves: {event.reason}."
        case schema.StopRequested():
            source = f" to node {event.source}" * bool(event.source) if event.rank is None else f" to rank {event.rank}"
            again = " Press Ctrl-C again to kill them." * (event.signal == "SIGINT" and not event.command)
            cause = event.command or event.signal + source
            return INFO, f"{cause}: the ranks have {event.grace:g} s to save and stop.{again}"
        case schema.RestartRequested():
            return INFO, "ftctl restart: the ranks save if they can, and start again."
        case schema.RolledBack():
            return WARNING, f"{describe_rollback(event.from_step, event.to_step, event.skip, event.detail)}."
        case schema.Skipped(rank=0):
            return INFO, describe_skip(event.step, event.count, event.epoch, event.batch)
        case schema.PassingFault():
            blame = f" It counts against node {event.node}, which has rank {event.rank}." * (event.rank is not None)
            return WARNING, CONSOLE_LINES["passing_fault"].format(step=event.step) + blame
        case schema.TimeLimit():
            return INFO, f"Slurm job {event.job} has {event.seconds_left:.0f} s left: stopping, as on SIGUSR1."
        case schema.Requeue(is_requeued=False):
            return WARNING, f"Slurm job {event.job} is not requeued: {event.reason}."
        case schema.Warning():
            return WARNING, event.text + _stacks(event)
        case schema.JobEnded():
            return INFO if event.exit_code == 0 else ERROR, event.summary
    (_, kind), *fields = list(schema.to_record(event).items())[5:]  # what follows the fields that all events have
    return DEBUG, " ".join([str(kind), *(f"{key}={value}" for key, value in fields)])


def _rank_line(event: schema.Began | schema.Resumed | schema.Retuned | schema.Saved) -> str:
    """Return the line that a rank prints itself where it has no launcher."""
    record = schema.to_record(event)
    return CONSOLE_LINES[str(record["kind"])].format(**record)


def _stacks(event: Fault | schema.Stall | schema.Warning) -> str:
    return f" Stacks: {event.stacks}" if event.stacks else ""


def _restart(event: schema.AttemptProgress) -> str:
    """A lost node uses up no restart, so the count may still be 0."""
    return f" Restart {event.restart} of {event.max_restarts}." * bool(event.restart)


def describe_fault(fault: Fault) -> str:
    """Name the culprit, where it was, and the victims."""
    who = f"rank {fault.rank} ({fault.culprit_node}, pid {fault.pid})"
    when = "" if fault.step is None else f" in step {fault.step + 1}"
    were = "was a victim" if len(fault.others) == 1 else "were victims"
    victims = f" {name_ranks(fault.others).capitalize()} {were}." * bool(fault.others)
    victims = victims if fault.is_certain else " It may be a victim of another rank, or of the network."
    memory = " Out of memory: its cgroup counts an OOM kill." * (fault.diagnosis == "out_of_memory")
    match fault.cause:
        case "node_lost" if fault.lost_nodes:
            return f"{name_nodes(fault.lost_nodes)} took {name_ranks(fault.lost_ranks)} out of the attempt."
        case "hang" if fault.timeout:
            return _hang(fault, who, when, _overdue(fault.timeout, fault.is_stopped))
        case "nccl_error":
            return f"NCCL reports an error on {who}{when}{_at(fault.place)}.{victims}"
        case "signal" if fault.status is not None:
            return f"{who} was ended by {_signal_name(-fault.status)}{when}.{memory}{victims}"
        case "exit" if fault.error or fault.status is not None:
            code = fault.error.exit_code if fault.error else fault.status
            return f"{who} exited with code {code}{when}.{memory}{victims}"
        case _ if error := fault.error:
            text = next(iter(error.text.strip().splitlines()), "")[:500].removesuffix(".")
            what = f"had a CUDA error ({error.type})" if fault.diagnosis == "cuda_error" else f"raised {error.type}"
            stuck = f" It had not exited {seconds(fault.timeout.limit)} later." if fault.timeout else ""
            return f"{who} {what}{when}{_at(error.place)}{': ' * bool(text)}{text}.{memory}{stuck}{victims}"
    return f"a fault on {fault.node}: {fault.cause or 'unknown'}."  # in a damaged log, or one of a later release


def describe_drain(drain: schema.Drained) -> str:
    if not drain.is_complete:
        return f"node {drain.target} went before its drain was complete."
    what = "which had no ranks"
    if drain.had_ranks:
        who = f"node {drain.successor} has its ranks" if drain.successor else "the job has shrunk"
        start = "whatever the script itself has saved" if drain.step is None else f"step {drain.step}"
        what = f"and {who}. Training goes on from {start}"
    machine = "The machine can go."
    if drain.hosts_store:
        machine = "The machine cannot go until the job ends, since it hosts the store. `ftctl store` runs one apart."
    return f"drained node {drain.target}, {what}. {machine}"


def describe_stall(stall: schema.Stall) -> str:
    what = "no progress, and no CPU use or I/O" if stall.is_idle else "busy, but no step, forward pass or collective"
    start, ranks = f"{what} for {seconds(stall.seconds)}.", [each for each in stall.ranks if not each.is_host]
    waiting = [each.rank for each in ranks if each.waits_in]
    if stall.rank is None or not waiting:
        return f"{start} {_places(ranks)}".strip()
    place = next((each.place for each in ranks if each.rank == stall.rank), "")
    who = f"{name_ranks(waiting).capitalize()} wait{'s' * (len(waiting) == 1)}"
    return f"{start} {who} for rank {stall.rank}{_at(place)}."


def native_lines(thread: schema.Thread) -> list[str]:
    """Return the lines that continue a thread's traceback."""
    return [f"In {library}: {function}" for library, function in thread.native]


def _native_frames(event: Fault | schema.Stall) -> str:
    """Say where in native code the culprit is, or the first rank where there is none."""
    ranks = [each for each in event.ranks if event.rank in (None, each.rank) and each.threads and not each.is_host]
    if not (ranks and (frames := ranks[0].threads[0].native[::-1][:_SHOWN_NATIVE])):
        return ""
    calls = ", from ".join(f"{function} ({library})" for library, function in frames)
    return f"rank {ranks[0].rank} is in native code: {calls}."


def _hang(fault: Fault, who: str, when: str, overdue: str) -> str:
    if fault.diagnosis == "mismatch":
        culprit = f"{who} is the odd one out" if fault.is_certain else "any may be the culprit"
        return f"the ranks' collectives do not match{when}, and {culprit}: {overdue}. {_places(fault.ranks)}"
    if not fault.is_certain:
        line = f"the ranks hung{when}, and any may be the culprit. The first late was {who}: {overdue}."
        return f"{line} {_places(fault.ranks)}".strip()
    waited = f" {name_ranks(fault.others).capitalize()} waited for it." * bool(fault.others)
    if fault.status == 0:
        return f"{who} finished too early: {overdue}.{waited}"
    return f"{who} hung{when}: {overdue}{_at(fault.place)}.{waited}"


def _places(ranks: list[RankEvidence]) -> str:
    """Say where the living ranks are. The places with the fewest ranks come first, since they tell most."""
    groups: dict[str, list[int]] = {}
    for each in ranks:
        if each.place and each.status is None and not each.is_host:
            shapes = "".join(f" on {first.shapes}" for first in each.pending[:1] if first.shapes)
            doing = f"in {each.waits_in}{shapes} " if each.waits_in else ""
            groups.setdefault(f"{doing}at {each.place}", []).append(each.rank)
    rarest = sorted(groups.items(), key=lambda group: len(group[1]))[:4]
    return " ".join(f"{name_ranks(numbers).capitalize()}: {doing}." for doing, numbers in rarest)


def _overdue(timeout: Timeout, is_stopped: bool) -> str:
    what = {
        "first_heartbeat": "no first heartbeat after",
        "heartbeat": "silent for",
        "section": f"in section {timeout.section!r} for",
        "out_of_section": "outside all sections for",
        "stopped": "frozen for",
        "collective": "no collective was finished in",
        "idle": "no progress, CPU use or I/O for",
        "setup": "idle while a group's set-up waited for",
        "gave_up": "a collective timed out after",
    }.get("stopped" if is_stopped and timeout.kind != "gave_up" else timeout.kind, "stuck for")
    return f"{what} {seconds(timeout.limit)}"


def _at(place: str) -> str:
    return f", at {place}" if place else ""


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
