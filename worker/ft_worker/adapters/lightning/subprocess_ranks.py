"""Lets Lightning start its own ranks, where the launcher has started one and the Trainer has several devices."""

import contextlib
import importlib
import os
import signal
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ft_worker import distributed
from ft_worker.adapters.lightning import private
from ft_worker.protocol import client, exit_codes

_SPAWNS_VARIABLE = "FT_SUPERVISOR_LIGHTNING_SPAWNS"
# With these, Lightning and its children would take each process for rank 0 of one, and each spawn would find the keys
# of the one before in the launcher's store.
_OF_ONE_RANK = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
)
_PASSED_ON = (signal.SIGTERM, signal.SIGUSR1)


def adapt(package: ModuleType) -> None:
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")

    def choose(detected: Any, processes: int) -> Any:
        if processes > 1 and os.environ.get("WORLD_SIZE") == "1" and not distributed.has_group():
            os.environ[_SPAWNS_VARIABLE] = "1"
            for name in _OF_ONE_RANK:
                os.environ.pop(name, None)
        return environments.LightningEnvironment() if _SPAWNS_VARIABLE in os.environ else detected

    private.override_detected_environment(package, choose)
    private.override_killing_of_ranks(package, _end_after_child)


def _end_after_child(children: list[Any]) -> None:
    """Lightning would send SIGKILL to this rank, which would then be blamed, and also in the middle of a stop."""
    ended = [each for each in children if each.returncode]
    for each in ended:
        client.send({"kind": "child_exited", "pid": each.pid, "status": each.returncode})
    if any(each.returncode not in (exit_codes.STOPPED, exit_codes.INTERRUPTED) for each in ended):
        os._exit(1)  # the main thread may be stuck in a collective. The launcher ends the other children


@contextlib.contextmanager
def passing_stops_on(trainer: Any) -> Iterator[None]:
    """Under `ddp_spawn` this process only waits for the ranks. It must outlive their stop, and exit as they do."""
    if not private.only_waits_for_ranks(trainer) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pid, received = os.getpid(), []

    def pass_on(number: int, _frame: object) -> None:
        if os.getpid() != pid:  # a rank of `ddp_fork`, outside its training
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        received.append(number)
        trainer.strategy.launcher.kill(number)

    unhandled = [number for number in _PASSED_ON if signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, pass_on)
    try:
        yield
    except Exception as error:
        if (code := getattr(error, "exit_code", None)) in (exit_codes.STOPPED, exit_codes.INTERRUPTED):
            raise SystemExit(code) from None
        if not received:
            raise
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
    if received:
        raise SystemExit(exit_codes.STOPPED)
