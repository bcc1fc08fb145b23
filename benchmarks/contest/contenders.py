"""Who takes part, and the commands that start each at its best settings."""

import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from launchers import LAUNCHERS, NVIDIAS_MAIN

JOBS = Path(__file__).absolute().with_name("jobs")
PEERS = Path(sys.prefix, "peers")  # where `make bench` installs them
Commands = list[list[str]]


class Setup(NamedTuple):
    ranks: int = 2
    fault: Literal["kill", "freeze", "node", None] = "kill"  # what the contender is set up for
    faults: int = 1
    arguments: Sequence[str] = ()  # of the workload


class Contender(NamedTuple):
    name: str
    kind: Literal["ours", "launcher", "library", "floor"]
    commands: Callable[[Setup], Commands]  # with a lost node, the last command is that node
    package: str = ""  # its folder under `PEERS`
    can_shrink: bool = True  # go on without a lost node

    @property
    def why_absent(self) -> str | None:
        return f"{self.package} is not installed" if self.package and not (PEERS / self.package).is_dir() else None


SILENCE = 2  # the seconds after which every contender gives up on a frozen rank or a lost node
_HUNG = f"--silence={SILENCE}"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _script(name: str, setup: Setup, *more: str) -> list[str]:
    return [str(JOBS / f"{name}.py"), *setup.arguments, *more]


def _launch(launcher: list[str], setup: Setup, script: list[str], rendezvous: str = "") -> Commands:
    start = [*launcher, "--local-addr=127.0.0.1", "--max-restarts=999"]
    if setup.fault != "node":
        return [[*start, "--standalone", f"--nproc-per-node={setup.ranks}", *script]]
    start += ["--nnodes=1:2", f"--nproc-per-node={setup.ranks // 2}", "--rdzv-backend=c10d", "--rdzv-id=contest"]
    start += [f"--rdzv-endpoint=127.0.0.1:{_free_port()}"]
    return [[*start, f"--rdzv-conf=is_host={is_host}{rendezvous}", *script] for is_host in (1, 0)]


def _ours(script: str, on_freeze: str, *flags: str) -> Callable[[Setup], Commands]:
    def commands(setup: Setup) -> Commands:
        limit = {"freeze": [f"{on_freeze}={SILENCE}"], "node": [f"--ft-node-timeout={SILENCE}"]}.get(setup.fault, [])
        return _launch([*LAUNCHERS["ft_launcher"], "--log-dir=.", *flags, *limit], setup, _script(script, setup))

    return commands


def _polling(setup: Setup) -> list[str]:
    return ["--monitor-interval=0.01"] if setup.fault else []


def _torchrun(setup: Setup) -> Commands:
    launcher = ["env", "TORCH_ELASTIC_WORKER_IDENTICAL=1", *LAUNCHERS["torchrun"], *_polling(setup)]
    # It has no heartbeats. A collective times out, and then it waits 30 s for the frozen rank to answer a SIGTERM.
    script = _script("plain", setup, *[_HUNG] * (setup.fault == "freeze"))
    rendezvous = f",keep_alive_interval=1,keep_alive_max_attempt={SILENCE},last_call_timeout=1"
    return _launch(launcher, setup, script, rendezvous)


def _nvidias(*flags: str) -> Callable[[Setup], Commands]:
    def commands(setup: Setup) -> Commands:
        launcher = [sys.executable, "-c", NVIDIAS_MAIN, *flags, *_polling(setup), "--ft-enable-nic-monitor=false"]
        if setup.fault == "freeze":
            launcher += [f"--ft-rank-heartbeat-timeout={SILENCE}", "--ft-workload-check-interval=0.05"]
        else:
            launcher += ["--ft-rank-heartbeat-timeout=600"]
        script = _script("plain", setup, *["--heartbeats"] * (setup.fault in ("freeze", None)))
        return _launch(launcher, setup, script, ",last_call_timeout=1")

    return commands


def _inprocess(setup: Setup) -> Commands:
    size = setup.ranks + setup.faults * (setup.fault in ("kill", "freeze"))  # a spare for each fault
    shared = ["env", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={_free_port()}", f"WORLD_SIZE={size}"]
    shared += ["TORCH_CPP_LOG_LEVEL=ERROR"]  # or each of its polls prints two warnings
    shared += [f"POLL={0.02 if setup.fault else 1}"]
    script = _script("with_inprocess", setup, *[_HUNG] * (setup.fault in ("freeze", "node")))
    return [[*shared, f"ACTIVE={setup.ranks}", f"RANK={rank}", sys.executable, *script] for rank in range(size)]


def _torchft(setup: Setup) -> Commands:
    address, lost_after = f"127.0.0.1:{_free_port()}", {"kill": 0.3, None: 600}.get(setup.fault, SILENCE)
    lighthouse = [sys.executable, str(PEERS / "torchft" / "bin" / "torchft_lighthouse"), f"--bind={address}"]
    lighthouse += [f"--min_replicas={1 if setup.fault else setup.ranks}", "--quorum_tick_ms=10"]
    lighthouse += ["--join_timeout_ms=100", f"--heartbeat_timeout_ms={lost_after * 1000:.0f}"]
    shared = ["env", f"TORCHFT_LIGHTHOUSE=http://{address}", f"ACTIVE={setup.ranks}"]
    script = _script("with_torchft", setup, *[_HUNG] * (setup.fault == "freeze"))
    again = ["sh", "-c", 'while :; do "$@"; done', "sh", sys.executable, *script]  # sooner than any launcher would
    return [lighthouse, *([*shared, f"REPLICA={rank}", *again] for rank in range(setup.ranks))]


def _bare_fork(setup: Setup) -> Commands:
    return [[sys.executable, str(JOBS / "bare_fork.py"), str(setup.ranks), *_script("plain", setup)]]


NVIDIAS_NEWER = Contender(
    "NVIDIA's launcher 0.6", "launcher", _nvidias("--ft-enable-nic-healthcheck=false"), "nvrx-0.6.0", can_shrink=False
)
UNCHANGED = Contender("ft_launcher, unchanged", "ours", _ours("plain", "--ft-freeze-timeout"))
RUN = Contender("ft_launcher, Run", "ours", _ours("with_run", "--ft-rank-heartbeat-timeout"))
TORCHRUN = Contender("torchrun", "launcher", _torchrun)
INPROCESS = Contender("NVIDIA's in-process", "library", _inprocess, "nvrx-0.6.0")
BARE_FORK = Contender("A bare fork", "floor", _bare_fork)
PEER_LIST = [
    TORCHRUN,
    Contender("NVIDIA's launcher 0.4.1", "launcher", _nvidias(), "nvrx-0.4.1"),
    NVIDIAS_NEWER,
    INPROCESS,
    Contender("torchft", "library", _torchft, "torchft"),
]
EVERYONE = [UNCHANGED, RUN, *PEER_LIST, BARE_FORK]
