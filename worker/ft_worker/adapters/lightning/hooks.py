"""State that a module or a callback keeps through `on_save_checkpoint` and `on_load_checkpoint`.

Only an object that has both is asked. One that only saves does it for the side effect, such as writing a file, and must
not be made to at every snapshot.
"""

from typing import Any

from ft_worker.adapters.attributes.kinds import REFUSALS
from ft_worker.adapters.lightning import private
from ft_worker.protocol.reports import notice_inexact

_HOOKS = "on_save_checkpoint", "on_load_checkpoint"
_HAS_RUN = "ft_has_run"


class CheckpointHooks:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._package, module = trainer, private.package_of(trainer), trainer.lightning_module
        self._owners = [(each, (trainer, module)) for each in trainer.callbacks if has_both(each)]
        self._owners += [(module, ())] * has_both(module)  # type: ignore[list-item]

    def save(self) -> dict[str, Any]:
        """Return the entries that the hooks add to a checkpoint, replace or extend."""
        if not self._owners:
            return {}
        checkpoint = self._checkpoint()
        before = {key: (value, set(value) if isinstance(value, dict) else None) for key, value in checkpoint.items()}
        for owner, arguments in self._owners:
            owner.on_save_checkpoint(*arguments, checkpoint)

        def is_theirs(key: str, value: Any) -> bool:
            plain, keys = before.get(key, (None, None))
            return key not in before or value is not plain or (keys is not None and not keys.issuperset(value))

        return {_HAS_RUN: True} | {key: value for key, value in checkpoint.items() if is_theirs(key, value)}

    def load(self, saved: dict[str, Any]) -> None:
        if not (saved and self._owners):
            return
        checkpoint = self._checkpoint() | {key: value for key, value in saved.items() if key != _HAS_RUN}
        for owner, arguments in reversed(self._owners):
            try:
                owner.on_load_checkpoint(*arguments, checkpoint)
            except REFUSALS as error:
                notice_inexact(f"on_load_checkpoint of {type(owner).__name__} has raised {error!r}")

    def _checkpoint(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._package.__version__,
            "state_dict": module.state_dict(),
            "callbacks": {},
            "loops": {},
            "optimizer_states": [],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(module.hparams),
        }


def has_both(owner: Any) -> bool:
    if any(kind.__module__.startswith("nvidia_resiliency_ext.") for kind in type(owner).__mro__):
        return False  # these calculate timeouts there, from a real save
    bases = ("callbacks.callback", "core.hooks")
    return not any(getattr(getattr(owner, name), "__module__", "").endswith(bases) for name in _HOOKS)
