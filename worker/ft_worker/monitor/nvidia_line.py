"""This process's connection to NVIDIA's launcher, through their own client, since they speak in pickled classes.

Their monitor serves one connection for each rank, and keeps a second one waiting. So all our clients share this one,
and give it up to a client of theirs that the script uses itself. A failure to send never reaches the script: their
launcher closes the connection when it stops the ranks, which is when `Run` must get on with its save.
"""

import contextlib
import functools
import gc
import math
import os
import sys
import threading
from collections import Counter
from importlib import import_module
from typing import Any

from ft_worker.monitor.timeouts import HeartbeatTimeouts, SectionTimeouts
from ft_worker.protocol.reports import say

_PACKAGE = "nvidia_resiliency_ext.fault_tolerance"
_SOCKET_VARIABLE = "FT_RANK_MONITOR_IPC_SOCKET"
_OWN_CLIENT = "the script uses NVIDIA's client itself"

_shared: "NvidiaLine | None" = None


def connect() -> "NvidiaLine | None":
    """Return the line, which the caller releases, or None where NVIDIA's launcher did not start this process."""
    global _shared
    if not _is_their_rank():
        return None
    if _shared is None or not _shared.is_open:
        try:
            _shared = NvidiaLine()
        except Exception as error:
            _say_unwatched(str(error) or repr(error))
            return None
    _shared.users += 1
    return _shared


def _is_their_rank() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if _SOCKET_VARIABLE in os.environ and not (multiprocessing and multiprocessing.parent_process()):
        return True
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    # Release 0.2 sets no variable of its own, and with --run-path a rank is itself a child by `multiprocessing`.
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/cmdline", errors="replace") as file:
        program = file.read().split("\0")[:3]
        return any(os.path.basename(word) == "ft_launcher" or f"{_PACKAGE}.launcher" in word for word in program)
    return False


def _say_unwatched(cause: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        say(f"NVIDIA's launcher gets no heartbeats from ft_worker: {cause}.")


class NvidiaLine:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self._open: Counter[str] = Counter()
        self._pid = os.getpid()
        was_imported = _PACKAGE in sys.modules
        self._package = import_module(_PACKAGE)
        kind = self._package.RankMonitorClient
        if was_imported and any(issubclass(type(each), kind) and each.is_initialized for each in gc.get_objects()):
            raise ConnectionError(_OWN_CLIENT)
        self._client = kind()
        self._plain_init = kind.init_workload_monitoring
        self._client.init_workload_monitoring()
        self._make_way_for_later_clients(kind)
        self.cfg = cfg = self._client.cfg
        self.section_limits: dict[str, float | None] = dict(getattr(cfg, "rank_section_timeouts", None) or {})
        self._outside_limit = getattr(cfg, "rank_out_of_section_timeout", None)
        self._heartbeat_limits = [cfg.initial_rank_heartbeat_timeout, cfg.rank_heartbeat_timeout]

    @property
    def is_open(self) -> bool:
        return self._client is not None and self._pid == os.getpid()

    @property
    def shortest_limit(self) -> float:
        limits = [*self._heartbeat_limits, self._outside_limit, self.section_limits.get("step")]
        return min(filter(None, limits), default=math.inf) if self.is_open else math.inf

    def beat(self) -> None:
        self._send("send_heartbeat")

    def open(self, name: str) -> None:
        with self.lock:
            self._open[name] += 1
            if self._open[name] == 1:
                self._send("start_section", name)

    def close(self, name: str) -> None:
        with self.lock:
            self._open[name] -= 1
            if not self._open[name]:
                self._send("end_section", name)

    def restart(self, name: str) -> None:
        with self.lock:
            self._send("end_section", name)
            self._send("start_section", name)

    def restart_outside(self) -> None:
        """Restart the out-of-section clock, if it is running."""
        with self.lock:
            if self._outside_limit is None or any(self._open.values()):
                return
            # From release 0.5 `end_all_sections` sends nothing, and from 0.6 each "step" counts as an iteration.
            if (name := min(self.section_limits, key="step".__eq__, default=None)) is None:
                self._send("end_all_sections")
            else:
                self._send("start_section", name)
                self._send("end_section", name)

    def set_calculated(self, heartbeat: HeartbeatTimeouts, sections: SectionTimeouts) -> None:
        state: dict[str, Any] = {}
        if heartbeat.were_calculated:
            state["heartbeat"] = dict(vars(heartbeat))
            self._heartbeat_limits = [heartbeat.initial, heartbeat.subsequent]
        if not hasattr(self._client, "start_section"):  # release 0.2
            state = state.get("heartbeat", {})
        elif sections.calculated_sections or sections.is_out_of_section_calculated:
            self.section_limits = {name: sections.section.get(name) for name in self.section_limits}
            # Their monitor keeps these for the next attempt, whose client then takes them for the configured ones.
            state["section"] = vars(sections) | {"section": dict(self.section_limits)}
            self._outside_limit = sections.out_of_section
        if state:
            self._send("load_state_dict", {"current_timeouts": state})

    def request(self, action: str, description: str) -> None:
        if kind := getattr(self._package, "WorkloadControlRequest", None):  # release 0.2 has none
            self._send("send_workload_control_request", kind(self._package.WorkloadAction[action], description))

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._hang_up()

    def _send(self, method: str, *arguments: Any) -> None:
        if self._pid != os.getpid():
            return  # a forked child, whose copy of the lock may be held for good
        with self.lock:
            if self.is_open:
                try:
                    getattr(self._client, method)(*arguments)
                except Exception as error:
                    self._hang_up()
                    _say_unwatched(str(error).rstrip(". "))

    def _hang_up(self) -> None:
        with self.lock:
            if self.is_open:
                client, self._client = self._client, None
                type(client).init_workload_monitoring = self._plain_init
                with contextlib.suppress(OSError):
                    client.shutdown_workload_monitoring()

    def _make_way_for_later_clients(self, kind: Any) -> None:
        @functools.wraps(self._plain_init)
        def init(*arguments: Any, **options: Any) -> Any:
            self._hang_up()
            _say_unwatched(_OWN_CLIENT)
            return self._plain_init(*arguments, **options)

        kind.init_workload_monitoring = init
