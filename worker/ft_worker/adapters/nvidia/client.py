"""The client that the stand-ins for NVIDIA's modules give to a script."""

import re
from dataclasses import replace
from importlib import metadata

from ft_worker.monitor import client
from ft_worker.monitor.config import FaultToleranceConfig
from ft_worker.protocol.messages import MonitorSettings

_HEARTBEAT_KEYS: tuple[str, ...] = ("initial_rank_heartbeat_timeout", "rank_heartbeat_timeout")


def _installed_release() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("nvidia-resiliency-ext"))[:2]))
    except metadata.PackageNotFoundError:
        return None


_RELEASE = _installed_release()


class RankMonitorClient(client.RankMonitorClient):
    """Our client, with the defaults that the script was written for.

    Scripts and NVIDIA's Lightning callback branch on `hb_timeouts.are_valid`, which up to release 0.5 holds unless a
    heartbeat timeout was turned off.
    """

    def _config_from(self, settings: MonitorSettings) -> FaultToleranceConfig:
        if _RELEASE is None:
            # A script that only uses sections must not be killed for sending no heartbeat.
            keys = _HEARTBEAT_KEYS if any(map(settings["given"].get, _HEARTBEAT_KEYS)) else ()
        else:
            keys = _HEARTBEAT_KEYS if _RELEASE < (0, 6) else ("num_warmup_iterations",)
        defaults = {key: getattr(FaultToleranceConfig, key) for key in keys if key not in settings["given"]}
        return replace(super()._config_from(settings), **defaults)
