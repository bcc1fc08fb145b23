"""Which exits are requests to stop, and which signal passes a stop on to a rank."""

import signal
from collections.abc import Collection

from ft_worker.protocol import exit_codes

_SLOW_DISK = 100e6  # bytes a second
_OVERHEAD = 3.0


def stop_requested_by(status: int, stop_signals: Collection[int]) -> int | None:
    """Return the signal that a rank's exit stands for, if the rank was told to stop rather than failed."""
    if status == exit_codes.STOPPED:
        return signal.SIGTERM
    # A rank that is still starting up has no handler yet, and shells and handlers exit with 128 plus the signal.
    # Other stop signals that end a rank are faults: SIGQUIT, say.
    number = -status if status < 0 else status - 128
    if number in stop_signals and number in (signal.SIGTERM, signal.SIGUSR1):
        return number
    return None


def is_obedient(status: int, stop_signals: Collection[int]) -> bool:
    """Say whether a rank that was asked to stop has ended for that reason."""
    return status in (exit_codes.FINISHED, exit_codes.STOPPED) or not {-status, status - 128}.isdisjoint(stop_signals)


def signal_for_rank(received: int, passed_on: Collection[int], caught: Collection[int]) -> int:
    """Choose the one signal that gives a rank, which has handlers for `caught`, its best chance to save.

    Python always catches SIGINT, so that says nothing of the script, and a handler for SIGTERM is preferred.
    """
    if received in passed_on and received in caught and received != signal.SIGINT:
        return received
    if signal.SIGTERM in caught:
        return signal.SIGTERM
    return received if received in caught else signal.SIGTERM


def time_to_save(grace: float, bytes_in_memory: int, last_save: float) -> float:
    """Return the end of the grace period that is kept for the rescue and for writing the state. Zero is unknown."""
    guess = 2 * last_save if last_save else bytes_in_memory / _SLOW_DISK if bytes_in_memory else grace
    return min(_OVERHEAD + guess, grace / 2)
