"""What runs beside the job: the launcher, its rank monitor and warm start, and `ftctl`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ft_supervisor.from_python.caller import JobFailed as JobFailed
    from ft_supervisor.from_python.caller import launch as launch

__all__ = ["JobFailed", "launch"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The names load on first use, because templates and ranks import this package too."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.from_python.caller"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
