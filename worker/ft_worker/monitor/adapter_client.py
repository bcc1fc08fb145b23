"""The client with which an adapter watches a script that has not asked for it."""

from ft_worker.monitor.client import RankMonitorClient
from ft_worker.monitor.pulse import Pulse


class AdapterClient(RankMonitorClient):
    """Its heartbeats do not say that the script can resume, as a script's own do. Only a session on it says that."""

    def _attach(self) -> Pulse:
        pulse = super()._attach()
        pulse.mark_as_adapters()
        return pulse
