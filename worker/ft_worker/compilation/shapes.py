"""Has a restart compile each frame with the dimensions dynamic that were dynamic at the step from which it resumes.

Dynamo first compiles a frame for the shapes that it meets, and again for any size once those change. A restart would
begin with the shapes of another batch: a graph that no cache has, and that may round differently. torch's own remedy,
PGO, has one profile for a frame, so that after a validation with another batch size the training's graph would be new.
Here there is one for each way in which the frame is called, and for each step at which that changed.
"""

import hashlib
import pickle
from pathlib import Path

import torch

from ft_worker import active_session
from ft_worker.protocol import files
from ft_worker.torch_private import CompiledFrame

_NO_SESSION = -1  # as a step


class ShapeHistory:
    """A file for each kind of call holds dynamo's profile of the frame, by the step in which it was compiled."""

    def __init__(self) -> None:
        self._compiled: set[tuple[Path, bool]] = set()  # by this process, and whether in a session

    def before_compiling(self, frame: CompiledFrame, folder: Path, is_restart: bool) -> Path | None:
        """Return the file for `after_compiling`, or None if the user has turned PGO on."""
        if torch.compiler.config.job_id is not None:
            return None
        path, step = folder / f"{hashlib.sha256(ascii(_kind_of_call(frame)).encode()).hexdigest()}.shapes", _step()
        if is_restart and (path, step != _NO_SESSION) not in self._compiled:
            # What was learnt in the step under way is learnt again, in the same order.
            frame.profile = _latest(_read(path), max(step - 1, _NO_SESSION)) or frame.profile
        self._compiled.add((path, step != _NO_SESSION))
        return path

    def after_compiling(self, frame: CompiledFrame, path: Path) -> None:
        history, step = _read(path), _step()
        if _latest(history, step) != frame.profile:
            files.write_atomically(path, pickle.dumps(history | {step: frame.profile}))


def _step() -> int:
    return active_session.session.steps.total if active_session.session else _NO_SESSION


def _read(path: Path) -> dict[int, object]:
    return dict(pickle.loads(path.read_bytes())) if path.exists() else {}


def _latest(history: dict[int, object], step: int) -> object:
    steps = [each for each in history if each <= step]
    return history[max(steps)] if steps else None


def _kind_of_call(frame: CompiledFrame) -> object:
    """Calls that differ in this never share a graph, whichever dimensions are dynamic."""
    code, modes = frame.code, (torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu"))
    arguments = {name: _kind_of(value, depth=2) for name, value in sorted(frame.arguments.items())}
    return Path(code.co_filename).name, code.co_firstlineno, code.co_name, modes, arguments


def _kind_of(value: object, depth: int) -> object:
    if isinstance(value, torch.nn.Module):
        return type(value).__name__, value.training, [_kind_of(each, 0) for each in value.parameters()]
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        shape = tuple(value.shape) if isinstance(value, torch.nn.Parameter) else value.dim()
        return value.dtype, shape, value.requires_grad
    if depth and isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return sorted({ascii(_kind_of(each, depth - 1)) for each in items})
    return value if isinstance(value, bool) else type(value).__name__
