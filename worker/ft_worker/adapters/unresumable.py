"""Tells the user, and the launcher, that a fit cannot be resumed. By default it is then not restarted."""

from ft_worker import collectives
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol import link, variables
from ft_worker.protocol.reports import report


def go_on_unsaved(monitor: RankMonitorClient, text: str) -> None:
    """Call it when there is no session, or none any more."""
    if link.is_supervised() or collectives.rank() == 0:
        report("notice", text=text)
    if not monitor.is_initialized:
        monitor.init_workload_monitoring()


def lose_attribute(monitor: RankMonitorClient, hook: str, cause: str) -> None:
    """One rank alone may find this, so the session goes on, and its state says what it lacks."""
    advice = (
        f"Make it in {hook} (a submodule in __init__), delete it before the step ends, or keep tensors and plain "
        "values in its place"
    )
    report("warning", text=f"{cause}, which cannot be saved, so the training cannot be resumed exactly. {advice}.")
    if monitor.is_initialized and not variables.resumes_anyway():
        monitor._pulse.mark_as_unresumable()
