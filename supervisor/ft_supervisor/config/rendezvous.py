"""How the nodes of a job find each other, from torchrun's flags."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Literal, TypeVar

from ft_supervisor.config import command_line, values
from ft_supervisor.config.command_line import CommandLine
from ft_supervisor.config.settings import Settings
from ft_supervisor.errors import BadInput
from ft_worker.monitor.config import installed_release

_T = TypeVar("_T")
PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_NODE_TIMEOUT = 5.0


@dataclass(frozen=True)
class EtcdSettings:
    prefix: str = ""
    is_https: bool = False
    authority: str | None = None  # files in PEM
    certificate: str | None = None
    key: str | None = None
    user: str | None = None
    password_file: str | None = None  # the password itself is in no setting, argument or variable, so none can show it
    ttl: float = 86400.0  # of the job's keys, once its last node has gone


@dataclass(frozen=True)
class RendezvousSettings:
    min_nodes: int
    max_nodes: int
    endpoints: tuple[tuple[str, int], ...]  # several only for etcd
    key: str = "none"  # tells the jobs on one store apart
    backend: Literal["static", "c10d", "etcd"] = "c10d"
    is_host: bool | None = None  # of the store. None: if the endpoint is this machine's, and nothing listens on it
    node_rank: int | None = None  # the group rank with static, and otherwise the order of the first assignment
    own_number: int | None = None  # as the user or the scheduler has given it, with any backend
    local_address: str | None = None
    join_timeout: float = 600.0
    last_call: float = 30.0
    node_timeout: float = _NODE_TIMEOUT
    store_timeout: float = 60.0
    checks_command: bool = True
    runs_once: bool = False  # its id is never used again, so a node that comes after the end is late
    etcd: EtcdSettings = EtcdSettings()
    ignored_keys: list[str] = field(default_factory=list)

    @property
    def duplicate_rank_timeout(self) -> float | None:
        """With static: how long to wait for one of two nodes with the same --node-rank to be lost."""
        return 2 * self.node_timeout if self.backend == "static" else None

    @property
    def name(self) -> str:
        return ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in self.endpoints)


def rendezvous(line: CommandLine, settings: Settings, task: int | None) -> RendezvousSettings | None:
    """Return None for a job of one node, which needs none. `task` is the scheduler's number for this node."""
    flags = line.torchrun
    (min_nodes, max_nodes), backend = flags["nnodes"], flags["rdzv_backend"]
    if _is_backend_implied(line):
        backend = "c10d"
    if flags["standalone"]:
        if min_nodes > 1:
            raise BadInput(f"--standalone runs one node, and --nnodes asks for at least {min_nodes}")
        return None
    if backend not in PORTS:
        plug_ins = metadata.entry_points(group="torchrun.handlers").names
        command_line.read(values.one_of(*PORTS, *plug_ins), backend, "--rdzv-backend")
    if backend == "static" and flags["node_rank"] >= max_nodes:
        raise BadInput(f"--node-rank {flags['node_rank']} needs more nodes than --nnodes {max_nodes} allows")
    if max_nodes == 1:
        return None
    if backend not in PORTS:
        raise BadInput(f"--rdzv-backend {backend}: several nodes meet through static, c10d or etcd only")
    options = _Options(flags["rdzv_conf"])
    is_static, is_etcd = backend == "static", backend.startswith("etcd")
    if options.take(str, "tcp", "store_type") != "tcp":
        raise BadInput("--rdzv-conf store_type: only tcp is supported. `ftctl store` runs a store apart from the nodes")
    interval = options.take(values.duration, None, "keep_alive_interval")
    attempts = options.take(values.integer(1), None, "keep_alive_max_attempt")
    torchruns_timeout = (interval or 5.0) * (attempts or 3) if interval or attempts else None
    node_timeout = settings.node_timeout or torchruns_timeout or _NODE_TIMEOUT
    join_timeout = max(
        options.take(values.duration, 600.0, "join_timeout", "timeout"),
        options.take(values.duration_or_zero, 0.0, "store_connect_wait_seconds"),  # NVIDIA's
    )
    return RendezvousSettings(
        min_nodes,
        min_nodes if _trains_on_min_nodes(line) else max_nodes,
        _endpoints(line, backend),
        key=flags["rdzv_id"] if flags["rdzv_id"] != "none" else settings.run_id or "none",
        backend="static" if is_static else "etcd" if is_etcd else "c10d",
        is_host=not is_etcd and options.take(values.switch, flags["node_rank"] == 0 if is_static else None, "is_host"),
        node_rank=flags["node_rank"] if is_static else task,
        own_number=flags["node_rank"] if is_static else flags["node_rank"] or task,
        local_address=flags["local_addr"] and flags["local_addr"].strip("[]"),
        join_timeout=join_timeout,
        last_call=options.take(values.duration_or_zero, 30.0, "last_call_timeout"),
        node_timeout=node_timeout,
        store_timeout=options.take(values.duration, 60.0, "read_timeout"),
        checks_command=options.take(values.switch, True, "check_command"),
        runs_once=options.take(values.switch, False, "run_once"),
        etcd=_etcd(options, node_timeout) if is_etcd else EtcdSettings(),
        ignored_keys=[f"--rdzv-conf {key}" for key in options.left],
    )


def _is_backend_implied(line: CommandLine) -> bool:
    """NVIDIA's default is c10d. Under torchrun's, which is static, nodes with no number would all be node 0.

    torchrun's node 0 may leave its number out. It then takes c10d too, and the numbered nodes still join it.
    """
    return line.torchrun["nnodes"][1] > 1 and not line.given & {"rdzv_backend", "node_rank"}


def _trains_on_min_nodes(line: CommandLine) -> bool:
    """NVIDIA's barrier rendezvous, its default from release 0.6, keeps all nodes beyond MIN as spares."""
    if "rdzv_impl" in line.ft:
        return bool(line.ft["rdzv_impl"] == "barrier")
    is_only_nvidias = _is_backend_implied(line) and bool(line.given & {"rdzv_endpoint", "master_addr"})
    return "segment" in line.ft or (is_only_nvidias and (installed_release() or ()) >= (0, 6))


class _Options:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.left = dict(given)

    def take(self, read: Callable[[str], _T], default: _T, *spellings: str) -> _T:
        keys = [key for key in spellings if key in self.left]
        found = [command_line.read(read, self.left.pop(key), f"--rdzv-conf {key}") for key in keys]
        return found[0] if found else default


def _endpoints(line: CommandLine, backend: str) -> tuple[tuple[str, int], ...]:
    flags, is_etcd = line.torchrun, backend.startswith("etcd")
    # torchrun's c10d goes to localhost whatever --master-addr says, and NVIDIA's goes there.
    is_at_master = flags["rdzv_backend"] == "static" or (not is_etcd and line.given & {"master_addr", "master_port"})
    master = flags["master_addr"], PORTS["static"] if flags["master_port"] is None else flags["master_port"]
    given = flags["rdzv_endpoint"] or [master if is_at_master else ("localhost", None)]
    if len(given) > 1 and not is_etcd:
        raise BadInput("--rdzv-endpoint lists several addresses, which only etcd has")
    if any(port == 0 for _, port in given):
        raise BadInput("the nodes cannot meet on port 0, which is another on each. Name a port")
    return tuple((host.strip("[]"), port or PORTS[backend]) for host, port in given)


def password_in(path: str) -> str:
    """Raise ValueError if the file holds none. It is read at each login, so a password can change under a job."""
    try:
        with open(values.readable_file(path), encoding="utf-8-sig", newline="") as file:
            password = file.read().rstrip("\r\n")
    except (OSError, UnicodeError):
        password = ""
    if not password:
        raise ValueError(f"{path!r} does not hold a password in UTF-8")
    return password


def _password_file(path: str) -> str:
    if not os.path.isfile(path):
        raise ValueError("there is no such file")  # its name may be the password, given here by mistake
    password_in(path)
    return path


def _etcd(options: _Options, node_timeout: float) -> EtcdSettings:
    settings = EtcdSettings(
        prefix=options.take(str, "", "etcd_prefix"),
        is_https=options.take(values.one_of("http", "https"), "http", "protocol") == "https",
        authority=options.take(values.readable_file, None, "ca_cert", "cacert"),
        certificate=options.take(values.readable_file, None, "ssl_cert", "cert"),
        key=options.take(values.readable_file, None, "ssl_cert_key", "key"),
        user=options.take(str, None, "user", "username"),
        password_file=options.take(_password_file, None, "password_file"),
        ttl=options.take(values.duration, max(EtcdSettings.ttl, node_timeout), "ttl"),
    )
    if (settings.user is None) != (settings.password_file is None):
        raise BadInput("--rdzv-conf: a login to etcd needs both user and password_file")
    if settings.ttl < node_timeout:
        raise BadInput(f"--rdzv-conf ttl must be at least the node timeout, which is {node_timeout:g} s")
    return settings
