"""Passes a client's heartbeats and sections on to NVIDIA's launcher (NVRx), where that has started the rank."""

import contextlib
import functools
import gc
import math
import os
import sys
import threading
from collections import Counter
from importlib import import_module
from time import monotonic
from typing import Any

from ft_worker.monitor.heartbeat import HeartbeatWriter
from ft_worker.monitor.timeouts import HeartbeatTimeouts, SectionTimeouts
from ft_worker.protocol.client import print_line
from ft_worker.protocol.slot import Slot

_PACKAGE = "nvidia_resiliency_ext.fault_tolerance"
_SOCKET_VARIABLE = "FT_RANK_MONITOR_IPC_SOCKET"
_OWN_CLIENT = "the script uses NVIDIA's client itself"
_COUNTER = "ft/excuses"
_CHECKS_PER_TIMEOUT = 10
_MAX_INTERVAL = 5.0

_shared: "NvrxConnection | None" = None


def connect() -> "NvrxConnection | None":
    """Return the connection, which the caller releases, or None where NVIDIA's launcher did not start this process."""
    global _shared
    if not _is_under_nvrx():
        return None
    if _shared is None or not _shared.is_open:
        try:
            _shared = NvrxConnection()
        except Exception as error:
            _warn_unwatched(str(error) or repr(error))
            return None
    _shared.users += 1
    return _shared


def _is_under_nvrx() -> bool:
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


def _warn_unwatched(cause: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print_line(f"NVIDIA's launcher gets no heartbeats from ft_worker: {cause}.")


class NvrxConnection:
    """This process's connection to NVIDIA's launcher, through their own client, since they send pickled classes.

    Their monitor serves one connection for each rank, and keeps a second one waiting. So all our clients share this
    one, and give it up to a client of theirs that the script uses itself. A failure to send never reaches the script:
    their launcher closes the connection when it stops the ranks, which is when `Run` must get on with its save.
    """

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
        self._original_init = kind.init_workload_monitoring
        self._client.init_workload_monitoring()
        self._yield_to_later_clients()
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
            self._disconnect()

    def _send(self, method: str, *arguments: object) -> None:
        if self._pid != os.getpid():
            return  # a forked child, whose copy of the lock may be held for good
        with self.lock:
            if self.is_open:
                try:
                    getattr(self._client, method)(*arguments)
                except Exception as error:
                    self._disconnect()
                    _warn_unwatched(str(error).rstrip(". "))

    def _disconnect(self) -> None:
        with self.lock:
            if self.is_open:
                client, self._client = self._client, None
                type(client).init_workload_monitoring = self._original_init
                with contextlib.suppress(OSError):
                    client.shutdown_workload_monitoring()

    def _yield_to_later_clients(self) -> None:
        @functools.wraps(self._original_init)
        def init(*arguments: object, **options: object) -> object:
            self._disconnect()
            _warn_unwatched(_OWN_CLIENT)
            return self._original_init(*arguments, **options)

        self._package.RankMonitorClient.init_workload_monitoring = init


class NvrxRelay(HeartbeatWriter):
    """NVIDIA's monitor judges each rank alone, and its heartbeat timeout runs on inside a section.

    So while any rank is in a section that is within its limit, a thread on every rank restarts their clocks. Ranks tell
    each other through a counter in the process group's store. Past the limit the thread does nothing, and their
    timeouts end the job.
    """

    def __init__(self, connection: NvrxConnection) -> None:
        super().__init__(Slot())
        self.connection = connection
        self._relayed_sections: set[str] = set()
        self._attached_at = self._excused_at = monotonic()
        self._store: Any = None
        self._count = 0
        self._must_tell_others = self._has_ended = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ft-relay", daemon=True)
        self._thread.start()

    def beat(self) -> None:
        super().beat()
        self.connection.beat()

    def excuse_silence(self) -> None:
        super().excuse_silence()
        self._must_tell_others = True
        self._restart_clocks()

    def open(self, name: str, limit: float | None) -> None:
        super().open(name, limit)
        # Their monitor fails on a section that it has no entry for, and would apply its own limit to a longer one.
        theirs = self.connection.section_limits
        if name in theirs and (limit or math.inf) <= (theirs[name] or math.inf):
            with self.connection.lock:
                self._relayed_sections.add(name)
                self.connection.open(name)

    def close(self, name: str) -> None:
        is_limited = name in self.open_sections and self.open_sections[name].is_limited
        super().close(name)
        with self.connection.lock:
            if name in self._relayed_sections:
                self._relayed_sections.remove(name)
                self.connection.close(name)
            else:
                self.connection.restart_outside()
        if is_limited and name != "step":
            self.excuse_silence()

    def set_calculated(self, heartbeat: HeartbeatTimeouts, sections: SectionTimeouts) -> None:
        self.connection.set_calculated(heartbeat, sections)
        self._wake.set()  # the interval may now have to be shorter

    def detach(self) -> None:
        self._has_ended = True
        self._wake.set()
        self._thread.join(_MAX_INTERVAL)  # a thread that comes back from torch while Python exits aborts the process
        super().detach()
        with self.connection.lock:
            while self._relayed_sections:
                self.connection.close(self._relayed_sections.pop())
            self.connection.release()

    def _run(self) -> None:
        while not self._has_ended:
            interval = min(self.connection.shortest_limit / _CHECKS_PER_TIMEOUT, _MAX_INTERVAL)
            self._wake.wait(interval)
            self._wake.clear()
            if not self._has_ended and self.connection.shortest_limit < math.inf:
                self._check(interval)

    def _check(self, interval: float) -> None:
        now, reading = monotonic(), self._slot.read()
        limited = [each for each in reading.sections if each.limit]
        is_excused = any(each.name != "step" for each in limited)
        if any(now > each.since + (each.limit or 0) for each in limited if each.name != "step"):
            return
        must_tell_others, self._must_tell_others = self._must_tell_others or is_excused, False
        # A rank that still sends heartbeats is not waiting for another, and need not ask the store.
        is_silent = now - (reading.last_heartbeat or self._attached_at) > interval
        if ((must_tell_others or is_silent) and self._exchange(must_tell_others)) or is_excused:
            self._restart_clocks()
        elif limited and self._has_beaten and now < limited[0].since + (limited[0].limit or 0):
            self.connection.beat()
        if reading.sections or reading.outside_limit is None:  # they do not know of the section or the warm-up
            self.connection.restart_outside()
        initial = reading.initial_limit
        # Their first heartbeat starts the shorter timeout, so none is sent in the first quarter of the longer one.
        if not self._has_beaten and initial and self._attached_at + initial / 4 < self._excused_at > now - initial:
            self.connection.beat()

    def _restart_clocks(self) -> None:
        self._excused_at = monotonic()
        with self.connection.lock:
            if self._has_beaten:
                self.connection.beat()
            if self._slot.read().step is not None:  # only under `Run` does a section also suspend these
                self.connection.restart_outside()
                if "step" in self._relayed_sections:
                    self.connection.restart("step")

    def _exchange(self, is_excused: bool) -> bool:
        """Tell the other ranks if this one is excused, and return whether any of them has been since the last time."""
        from ft_worker import distributed, torch_private

        try:
            if self._store is None and distributed.has_group() and distributed.world_size() > 1:
                self._store = torch_private.default_store().clone()  # type: ignore[attr-defined]
            if self._store is not None:
                expected, self._count = self._count + is_excused, self._store.add(_COUNTER, int(is_excused))
                return bool(self._count != expected)
        except (RuntimeError, ValueError):  # the group is gone, which is the script's to deal with
            self._store = None
        return False
