"""For scripts that spawn their own ranks: tells the launcher who those are and how they end, and shares its store."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ft_worker.protocol import client, env_vars, exceptions
from ft_worker.startup.import_callbacks import when_imported


def install() -> None:
    when_imported("torch", _adapt_torch)
    when_imported("multiprocessing.popen_fork", _report_exits)


def _adapt_torch(torch: ModuleType) -> None:
    from ft_worker import torch_private

    if torch.distributed.is_available():
        torch_private.on_default_group(_announce)
        torch_private.share_agent_store_if(lambda port: str(port) == os.environ.get(env_vars.STORE_PORT, str(port)))
        torch_private.wrap_spawned_functions(_reporting)


def _announce(rank: int, group: str) -> None:
    client.send({"kind": "rank_started", "number": rank, "group": group})
    if "probe" in env_vars.features():
        from ft_worker.probe import probe

        probe.attach()


def _reporting(function: Callable[..., object]) -> Callable[..., object]:
    """`mp.spawn` names the first child that it sees end, which may only have lost a peer."""

    def spawned(index: int, *arguments: object) -> object:
        _announce(index, group="")
        try:
            return function(index, *arguments)
        except (Exception, SystemExit) as error:
            if isinstance(exceptions.behind_exit(error), Exception) and (code := exceptions.exit_code_of(error)):
                client.send({"kind": "uncaught", "error": exceptions.describe(error, code)})
            raise

    return spawned


def _report_exits(popen_fork: ModuleType) -> None:
    """Only a process's parent learns its exit code. It reports that before it ends the other children."""
    original = popen_fork.Popen.poll

    @functools.wraps(original)
    def poll(self: Any, *arguments: Any, **options: Any) -> Any:
        was_known = self.returncode is not None
        if (status := original(self, *arguments, **options)) and not was_known:
            client.send({"kind": "child_exited", "pid": self.pid, "status": status})
        return status

    popen_fork.Popen.poll = poll
