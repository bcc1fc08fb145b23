"""The client that the stand-ins for NVIDIA's modules give to a script."""

from collections.abc import Callable
from dataclasses import replace

from ft_worker.monitor import client
from ft_worker.monitor.config import FaultToleranceConfig, installed_release
from ft_worker.protocol.messages import MonitorSettings

_HEARTBEAT_KEYS: tuple[str, ...] = ("initial_rank_heartbeat_timeout", "rank_heartbeat_timeout")
_RELEASE = installed_release()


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

    def start_section(self, section: str) -> None:
        self._leniently(super().start_section, section)

    def end_section(self, section: str) -> None:
        self._leniently(super().end_section, section)

    def _leniently(self, action: Callable[[str], None], section: str) -> None:
        """From release 0.5, a section out of order is skipped, and logged only if the settings name it."""
        try:
            action(section)
        except client.RankMonitorClientError as error:
            is_named = section in self.cfg.rank_section_timeouts
            if not self.is_initialized or (is_named and _RELEASE is not None and _RELEASE < (0, 5)):
                raise
            if is_named:
                self.logger.error("%s, so the call is skipped.", error)
