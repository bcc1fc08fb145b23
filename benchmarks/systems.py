"""The systems that are compared, and the commands that run the workload under each, at its best settings."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from jobs.ports import free_ports
from support import harness

JOBS = Path(__file__).absolute().with_name("jobs")
PEERS = harness.ROOT / ".venv-bench" / "peers"  # where `make bench` installs them
SILENCE = 2  # the seconds after which every system gives up on a frozen rank or a lost node
NVIDIAS_LAUNCHER = [sys.executable, "-c", "from nvidia_resiliency_ext.fault_tolerance.launcher import main; main()"]
HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"  # which our launcher gives its ranks by default
_WITH_TIMEOUT = f"--silence={SILENCE}"

Commands = list[list[str]]


class Setup(NamedTuple):
    ranks: int = 2  # of the whole job
    fault: Literal["kill", "freeze", "node", None] = "kill"  # what the system is set up for
    faults: int = 1
    arguments: Sequence[str] = ()  # of the workload
    nodes: int = 1
    scripts: str = ""  # what the names of the job's scripts start with


class System(NamedTuple):
    name: str
    kind: Literal["ours", "launcher", "library", "baseline"]
    commands: Callable[[Setup], Commands]  # where a node is to be lost, the last command is that node
    package: str = ""  # its folder under `PEERS`
    can_shrink: bool = True  # go on without a lost node

    @property
    def why_absent(self) -> str | None:
        return f"{self.package} is not installed" if self.package and not (PEERS / self.package).is_dir() else None

    @property
    def variables(self) -> dict[str, str]:
        return {"PYTHONPATH": str(PEERS / self.package)} if self.package else {}


def on_one_node(launcher: Sequence[str], ranks: int) -> list[str]:
    """Return the start of a command, for any launcher that takes torchrun's flags."""
    return [*launcher, "--standalone", "--local-addr=127.0.0.1", "--max-restarts=999", f"--nproc-per-node={ranks}"]


def _free_address() -> str:
    return f"127.0.0.1:{free_ports(1)[0]}"


def _script(name: str, setup: Setup, *more: str) -> list[str]:
    return [str(JOBS / f"{setup.scripts}{name}.py"), *setup.arguments, *more]


def _launch(launcher: list[str], setup: Setup, script: list[str], elastic_settings: str = "") -> Commands:
    if setup.nodes == 1:
        return [[*on_one_node(launcher, setup.ranks), *script]]
    nodes, settings = (f"1:{setup.nodes}", elastic_settings) if setup.fault == "node" else (setup.nodes, "")
    start = [*launcher, "--local-addr=127.0.0.1", "--max-restarts=999"]
    start += [f"--nnodes={nodes}", f"--nproc-per-node={setup.ranks // setup.nodes}"]
    start += ["--rdzv-backend=c10d", "--rdzv-id=benchmark", f"--rdzv-endpoint={_free_address()}"]
    return [[*start, f"--rdzv-conf=is_host={int(node == 0)}{settings}", *script] for node in range(setup.nodes)]


def _ours(script: str, freeze_flag: str) -> Callable[[Setup], Commands]:
    def commands(setup: Setup) -> Commands:
        limits = {"freeze": [f"{freeze_flag}={SILENCE}"], "node": [f"--ft-node-timeout={SILENCE}"]}
        launcher = [*harness.LAUNCHER, "--log-dir=logs", *limits.get(setup.fault, [])]
        return _launch(launcher, setup, _script(script, setup))

    return commands


def _polling(setup: Setup) -> list[str]:
    return ["--monitor-interval=0.01"] if setup.fault else []


def _torchrun(setup: Setup) -> Commands:
    # With its default, a store that all attempts share, torchrun often fails to recover at all.
    launcher = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "TORCH_ELASTIC_WORKER_IDENTICAL=1", *harness.TORCHRUN]
    # It has no heartbeats. A collective times out, and then it waits 30 s for the frozen rank to answer a SIGTERM.
    script = _script("plain", setup, *[_WITH_TIMEOUT] * (setup.fault == "freeze"))
    elastic_settings = f",keep_alive_interval=1,keep_alive_max_attempt={SILENCE},last_call_timeout=1"
    return _launch([*launcher, *_polling(setup)], setup, script, elastic_settings)


def _torchrun_in_huge_pages(setup: Setup) -> Commands:
    return [["env", HUGE_PAGES, *each] for each in _torchrun(setup)]


def _nvidias(*flags: str) -> Callable[[Setup], Commands]:
    def commands(setup: Setup) -> Commands:
        launcher = [*NVIDIAS_LAUNCHER, *flags, *_polling(setup), "--ft-enable-nic-monitor=false"]
        if setup.fault == "freeze":
            launcher += [f"--ft-rank-heartbeat-timeout={SILENCE}", "--ft-workload-check-interval=0.05"]
        else:
            launcher += ["--ft-rank-heartbeat-timeout=600"]
        script = _script("plain", setup, *["--heartbeats"] * (setup.fault in ("freeze", None)))
        return _launch(launcher, setup, script, ",last_call_timeout=1")

    return commands


def _inprocess(setup: Setup) -> Commands:
    size = setup.ranks + setup.faults * (setup.fault in ("kill", "freeze"))  # a spare for each fault
    shared = ["env", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_ports(1)[0]}", f"WORLD_SIZE={size}"]
    shared += ["TORCH_CPP_LOG_LEVEL=ERROR"]  # or each of its polls prints two warnings
    shared += [f"POLL={0.02 if setup.fault else 1}"]
    script = _script("with_inprocess", setup, *[_WITH_TIMEOUT] * (setup.fault in ("freeze", "node")))
    return [[*shared, f"ACTIVE={setup.ranks}", f"RANK={rank}", sys.executable, *script] for rank in range(size)]


def _torchft(setup: Setup) -> Commands:
    address, lost_after = _free_address(), {"kill": 0.3, None: 600}.get(setup.fault, SILENCE)
    lighthouse = [sys.executable, str(PEERS / "torchft" / "bin" / "torchft_lighthouse"), f"--bind={address}"]
    lighthouse += [f"--min_replicas={1 if setup.fault else setup.ranks}", "--quorum_tick_ms=10"]
    lighthouse += ["--join_timeout_ms=100", f"--heartbeat_timeout_ms={lost_after * 1000:.0f}"]
    shared = ["env", f"TORCHFT_LIGHTHOUSE=http://{address}", f"ACTIVE={setup.ranks}"]
    script = _script("with_torchft", setup, *[_WITH_TIMEOUT] * (setup.fault == "freeze"))
    # A shell loop starts a killed replica again, sooner than any launcher would.
    again = ["sh", "-c", 'while :; do "$@"; done', "sh", sys.executable, *script]
    return [lighthouse, *([*shared, f"REPLICA={rank}", *again] for rank in range(setup.ranks))]


def _bare_fork(setup: Setup) -> Commands:
    return [[sys.executable, str(JOBS / "bare_fork.py"), str(setup.ranks), *_script("plain", setup)]]


UNCHANGED = System("ft_launcher, unchanged", "ours", _ours("plain", "--ft-freeze-timeout"))
RUN = System("ft_launcher, Run", "ours", _ours("with_run", "--ft-rank-heartbeat-timeout"))
TORCHRUN = System("torchrun", "launcher", _torchrun)
TUNED_TORCHRUN = System("torchrun with huge pages", "launcher", _torchrun_in_huge_pages)  # only for a large state
NVIDIAS_OLDER = System("NVIDIA's launcher 0.4.1", "launcher", _nvidias(), "nvrx-0.4.1")
NVIDIAS_NEWER = System(
    "NVIDIA's launcher 0.6", "launcher", _nvidias("--ft-enable-nic-healthcheck=false"), "nvrx-0.6.0", can_shrink=False
)
INPROCESS = System("NVIDIA's in-process", "library", _inprocess, "nvrx-0.6.0")
TORCHFT = System("torchft", "library", _torchft, "torchft")
BARE_FORK = System("A bare fork", "baseline", _bare_fork)
SUPERVISORS = [UNCHANGED, RUN, TORCHRUN, NVIDIAS_OLDER, NVIDIAS_NEWER, INPROCESS, TORCHFT]
SYSTEMS = [*SUPERVISORS, BARE_FORK]
