"""In a drill, writes a line of digests for each optimizer step of a rank, and keeps its saves in the drill's folder.

An unchanged script does not say where it has resumed. The parameters do: they are those of some earlier step.
"""

import functools
import json
import os
import sys
import tempfile
import time
import warnings
import weakref
from collections import Counter, deque
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ft_worker.errors import CheckpointError
from ft_worker.faults import actions
from ft_worker.protocol import client, env_vars, traces
from ft_worker.protocol.traces import Row
from ft_worker.startup.import_callbacks import when_imported

if TYPE_CHECKING:
    from torch.optim import Optimizer

_MAX_INPUTS = 64


class _Trace:
    def __init__(self) -> None:
        import torch

        from ft_worker.faults import digests

        self._torch, self._digests = torch, digests
        self.steps: dict[str, int] = {}  # finished, by optimizer
        self._names: dict[Optimizer, str] = {}
        self._kinds = Counter[str]()
        self._first_shapes: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._open_rows: dict[Optimizer, Row] = {}
        self._inputs: deque[str] = deque(maxlen=_MAX_INPUTS)
        self._loaded = self._batch = ""
        self._has_saved = False

    def note_optimizer(self, optimizer: "Optimizer") -> None:
        """It is known by the shapes that it was made with, since a resumed one has its added groups at once."""
        self._first_shapes[optimizer] = self._digests.of_shapes(optimizer)

    def note_batch(self, batch: object) -> None:
        self._loaded = self._digests.of(batch)

    def before_forward(self, _module: object, arguments: tuple[object, ...]) -> None:
        """A module's arguments that need no gradient are data. A wrapper passes the same ones on, which count once."""
        torch = self._torch
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            data = [each for each in arguments if isinstance(each, torch.Tensor) and not each.requires_grad]
            if data and [digest := self._digests.of(data)] != list(self._inputs)[-1:]:
                self._inputs.append(digest)
                self._batch = self._loaded

    def before_step(self, optimizer: "Optimizer", *_: object) -> None:
        if not self._torch.compiler.is_compiling() and not self._only_makes_state(optimizer):
            row: Row = {"began_at": time.time(), "before": self._digests.of_optimizer(optimizer)}
            if optimizer not in self._names:
                row |= self._register(optimizer, row["before"])
            self._open_rows[optimizer] = row

    def after_step(self, optimizer: "Optimizer", *_: object) -> None:
        if self._torch.compiler.is_compiling() or (row := self._open_rows.pop(optimizer, None)) is None:
            return
        name = self._names[optimizer]
        self.steps[name] += 1
        settings = [{key: each[key] for key in each if key != "params"} for each in optimizer.param_groups]
        row |= {
            "optimizer": name,
            "step": self.steps[name],
            "attempt": int(os.environ[env_vars.ATTEMPT]),
            "after": self._digests.of_optimizer(optimizer),
            "settings": self._digests.of(settings),
            "lr": float(settings[0].get("lr") or 0),
            "inputs": list(self._inputs),
            "batch": self._batch or self._loaded,
            "streams": self._digests.of_generators(),
            "has_saved": self._has_saved,
            "time": time.time(),
        }
        self._inputs.clear()
        self._batch, self._has_saved = "", False
        with open(traces.path(_folder(), _rank()), "a") as file:
            file.write(f"\n{json.dumps(row)}")  # a line that a kill has cut short does not spoil the next

    def around_save(self, target: actions.SaveTarget, write: actions.Write) -> None:
        path, temporary = actions.path_of(target), Path(tempfile.gettempdir()).resolve()
        if path and (not _is_in(path, temporary) or _is_in(path, Path.cwd())):
            check_inside(Path(path))
        write()
        self._has_saved = True

    def _only_makes_state(self, optimizer: "Optimizer") -> bool:
        """DCP's `get_state_dict` and `set_state_dict` step an empty optimizer with no gradient and no learning rate."""
        is_idle = not (optimizer.state or any(each.get("lr") for each in optimizer.param_groups))
        return is_idle and self._digests.has_only_zero_gradients(optimizer)

    def _register(self, optimizer: "Optimizer", state: list[str]) -> Row:
        """Name an optimizer at its first step in this process, and find the step that it goes on from."""
        shapes = self._first_shapes.get(optimizer) or self._digests.of_shapes(optimizer)  # a copy has none
        kind = f"{type(optimizer).__name__} {shapes[:6]}"
        self._kinds[kind] += 1
        self._names[optimizer] = name = f"{kind} {self._kinds[kind]}"
        if os.environ[env_vars.ATTEMPT] == "0" and not env_vars.goes_on():
            self.steps[name] = 0
            return {}
        own, clean = (
            [row for row in traces.read(traces.path(folder, _rank())) if row["optimizer"] == name]
            for folder in (_folder(), _folder().with_name(traces.CLEAN))
        )
        self.steps[name], restored = traces.resumed_from(state, own, clean)
        return {"restored": restored}


_trace: _Trace | None = None


def install() -> None:
    when_imported("torch", _watch_torch)


def finished_steps() -> int | None:
    """None until the attempt's first optimizer step begins."""
    return max(_trace.steps.values(), default=None) if _trace else None


def is_on() -> bool:
    return _trace is not None


def check_inside(path: Path) -> None:
    """Raise CheckpointError, which no restart follows, rather than let a drill touch a real job's checkpoints."""
    if not _is_in(path, _folder()):
        text = f"a drill saves only inside its own folders, and {path} is outside. Put {{dir}} in that path"
        client.send({"kind": "no_restart", "reason": text})
        raise CheckpointError(text)


def _watch_torch(_: ModuleType) -> None:
    global _trace
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim import Optimizer
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    from ft_worker import torch_private

    _trace = trace = _Trace()
    original = Optimizer.__init__

    @functools.wraps(original)
    def init(optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        original(optimizer, *args, **kwargs)  # type: ignore[arg-type]
        trace.note_optimizer(optimizer)

    Optimizer.__init__ = init  # type: ignore[method-assign, assignment]
    warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
    register_module_forward_pre_hook(_trace.before_forward)
    register_optimizer_step_pre_hook(_trace.before_step)
    register_optimizer_step_post_hook(_trace.after_step)
    torch_private.on_batch(_trace.note_batch)
    actions.intercept_saves(_trace.around_save)


def _is_in(path: str | Path, folder: Path) -> bool:
    return Path(path).resolve().is_relative_to(folder.resolve())


def _folder() -> Path:
    return Path(os.environ[env_vars.DRILL_FOLDER])


def _rank() -> int:
    dist = sys.modules["torch"].distributed
    has_group = dist.is_available() and dist.is_initialized()
    return int(dist.get_rank() if has_group else os.environ[env_vars.RANK])
