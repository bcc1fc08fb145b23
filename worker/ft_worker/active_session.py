"""The `Run` that this process is in, for the orders that reach it through the probe."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ft_worker.training.session import Session

session: "Session | None" = None
