"""Says which kind of resume each installed framework gets, for `ftctl doctor`."""

import importlib
import importlib.util
from collections.abc import Iterator

from ft_worker.adapters import releases

_NAMES = {"transformers": "transformers", "lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def installed() -> Iterator[str]:
    return filter(importlib.util.find_spec, _NAMES)


def resume_of(name: str) -> tuple[bool, str]:
    """Return whether it is exact, and a sentence. Raise ImportError if the framework cannot be imported."""
    package = importlib.import_module(_NAMES[name])
    adapter = importlib.import_module(f"ft_worker.adapters.{name.removeprefix('pytorch_')}.private")
    known, number = adapter.RELEASES, releases.number_of(package)
    if number < getattr(adapter, "OLDEST_PUBLIC_API", ()):
        return False, "{} is not resumed. Install {}.{} or later".format(
            package.__version__, *adapter.OLDEST_PUBLIC_API
        )
    if problem := releases.problem(package, known):
        return False, f"it resumes from its own checkpoints, and not exactly: {problem}"
    newer = ". It is newer than {}.{}, but has all that the adapter uses".format(*known.newest)
    return True, f"{package.__version__} resumes exactly{newer * (number > known.newest)}"
