"""What a rank tells its launcher as it leaves a training on an error, a stop or a rollback, and how it then exits."""

import signal
import time
import traceback
from typing import NoReturn

from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.protocol import client, exceptions, exit_codes, user_code
from ft_worker.training.coordinator import Coordinator, StopSignals


def report(error: BaseException) -> int:
    """Return the exit code that the error stands for."""
    if code := exit_codes.UNRECOVERABLE if isinstance(error, CheckpointError) else exceptions.exit_code_of(error):
        info = exceptions.describe(error, code)
        info["place"] = _place_of(error)
        client.send({"kind": "error", "error": info})
    return code


def ask_to_stop(coordinator: Coordinator, stop_signal: int) -> None:
    client.send({"kind": "stop", "signal": stop_signal})
    coordinator.ask_to_stop(stop_signal)


def after_stop(peers: Peers, signals: StopSignals, stop_signal: int) -> NoReturn:
    """All ranks call it, once the state is saved."""
    try:
        if task := signals.submitit_task:
            task.requeue_after(stop_signal)
    finally:
        peers.broadcast(None)  # torchrun, and srun if so set, end all ranks when one exits with an error code
        peers.leave()
        signals.ignore_from_now_on()
    _exit_for(stop_signal)


def after_rollback(peers: Peers, signals: StopSignals, rollback: Rollback) -> NoReturn:
    """All ranks call it, once the rollback is on disk. They wait to be killed, so no more of the script runs."""
    peers.broadcast(None)
    if not client.is_supervised():
        peers.leave()
        kind = FloatingPointError if rollback.cause == "non_finite" else RuntimeError
        raise kind(f"{rollback}. The same command goes on from there")
    if peers.rank == 0:
        client.send({"kind": "rolled_back", "rollback": rollback})
    while not signals.received:
        time.sleep(0.05)
    signals.ignore_from_now_on()
    _exit_for(signals.received)  # the launcher saves the newest state that is not abandoned


def _exit_for(stop_signal: int) -> NoReturn:
    raise SystemExit(exit_codes.INTERRUPTED if stop_signal == signal.SIGINT else exit_codes.STOPPED)


def _place_of(error: BaseException) -> str:
    """The traceback of an error in `__enter__` or `__exit__` has not reached the script yet."""
    frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
    return user_code.place_in([(each.filename, each.lineno or 0, each.name) for each in frames])[-1000:]
