"""Waits in a rank for the moment of each fault that the launcher has sent.

A fault in a step comes as its forward pass begins, or where that is not seen, just before its optimizer step. A NaN
comes as its backward pass begins. The launcher is asked first, so that it has logged the fault and will not send it to
the next attempt.
"""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ft_worker import active_session
from ft_worker.faults import actions, trace
from ft_worker.protocol import client, env_vars
from ft_worker.protocol.messages import Injection

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle


class Triggers:
    def __init__(self, count_steps: Callable[[], int]) -> None:
        """`count_steps` gives the optimizer steps of all attempts, which stand in where the run's step is unknown."""
        self._count_steps, self._pid = count_steps, os.getpid()
        self._waiting: dict[str, Injection] = {}
        self._from_start: list[Injection] = []
        self._slowdowns: list[actions.Slowdown] = []
        self._lock = threading.Lock()  # the probe's thread adds, and the writer's thread saves
        self._is_hooked = False
        self._forward_hook: RemovableHandle | None = None

    def add(self, faults: list[Injection], is_from_start: bool) -> None:
        self._waiting |= {each.name: each for each in faults}
        self._from_start += faults if is_from_start else []

    def hook(self) -> None:
        """Call it after `add`, and only once torch has been imported."""
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        with self._lock:
            if not self._is_hooked:
                self._is_hooked = True
                register_optimizer_step_pre_hook(self._before_step)
                actions.intercept_saves(self._around_save)
                actions.intercept_setup(self._in_setup)
                actions.spoil_gradients(self._is_nan_due)
        # A fault in a later step must wait, since only a step shows where the script has resumed.
        self._watch_forward(any((each.step or 1) == 1 for each in self._step_faults()))

    def _before_step(self, *_: object) -> None:
        import torch

        if torch.compiler.is_compiling() or os.getpid() != self._pid:
            return
        step = self._finished_steps() + 1
        while self._from_start:
            fault = self._from_start.pop()
            if fault.step and fault.step < step and not _needs_file(fault):  # the run has resumed beyond it
                self._waiting.pop(fault.name, None)
        self._fire_in(step)
        self._watch_forward(any((each.step or 0) == step + 1 for each in self._step_faults()))
        for each in self._slowdowns:
            each.delay_step()

    def _before_forward(self, *_: object) -> None:
        import torch

        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and os.getpid() == self._pid:
            self._fire_in(self._finished_steps() + 1)

    def _watch_forward(self, is_needed: bool) -> None:
        """Only near a fault, since a global hook puts every module on its slow path."""
        from torch.nn.modules.module import register_module_forward_pre_hook

        with self._lock:
            if is_needed and self._forward_hook is None:
                self._forward_hook = register_module_forward_pre_hook(self._before_forward)
            elif self._forward_hook is not None and not is_needed:
                self._forward_hook.remove()
                self._forward_hook = None

    def _fire_in(self, step: int) -> None:
        for fault in self._step_faults():
            if (fault.step or 0) > step:
                continue
            if fault.kind == "damaged-checkpoint" and (session := active_session.session):
                path = actions.file_to_damage(session.folder, int(os.environ[env_vars.RANK]))
                if path and self._confirm(fault, step, str(path)):
                    actions.damage(path)
            elif self._confirm(fault, step):
                if fault.kind == "slowdown":
                    self._slowdowns.append(actions.Slowdown(fault))
                actions.perform(fault)

    def _is_nan_due(self) -> bool:
        for fault in list(self._waiting.values()):
            if fault.kind == "nan" and os.getpid() == self._pid:
                step = self._finished_steps() + 1
                is_passed = fault in self._from_start and (fault.step or step) < step  # the run has resumed beyond it
                if (fault.step or 0) <= step and not is_passed and self._confirm(fault, step):
                    return True
        return False

    def _in_setup(self) -> None:
        for fault in list(self._waiting.values()):
            if fault.kind == "setup-hang" and os.getpid() == self._pid and self._confirm(fault, 0):
                actions.perform(fault)

    def _around_save(self, target: actions.SaveTarget, write: actions.Write) -> None:
        step = self._finished_steps()
        due = [each for each in list(self._waiting.values()) if _is_in_save(each) and (each.step or 0) <= step]
        start = actions.start_of(target) if due else 0
        write()
        for fault in due if os.getpid() == self._pid else ():
            if self._confirm(fault, step, actions.path_of(target)):
                actions.truncate_save(target, start)
                if fault.kind != "damaged-checkpoint":
                    actions.perform(fault)
                    write()  # the rank has survived the fault, so the file must be complete

    def _confirm(self, fault: Injection, step: int, path: str = "") -> bool:
        if self._waiting.pop(fault.name, None) is None:
            return False
        problem = actions.why_impossible(fault.kind)
        try:
            reply, _ = client.request(
                {"kind": "fault_due", "name": fault.name, "step": step, "path": path, "problem": problem}
            )
        except OSError:  # the attempt is over
            return False
        return reply["is_due"]

    def _step_faults(self) -> list[Injection]:
        waiting = list(self._waiting.values())
        return [each for each in waiting if not _is_in_save(each) and each.kind not in ("setup-hang", "nan")]

    def _finished_steps(self) -> int:
        if (step := trace.finished_steps()) is not None:
            return step
        if session := active_session.session:
            return session.steps.total
        return 0 if trace.is_on() else self._count_steps()


def _needs_file(fault: Injection) -> bool:
    return fault.during_save or fault.kind in ("failed-write", "damaged-checkpoint")


def _is_in_save(fault: Injection) -> bool:
    """Whether it comes during a save. `Run` checksums what it has written, so its files are damaged only later."""
    return _needs_file(fault) and not (fault.kind == "damaged-checkpoint" and active_session.session)
