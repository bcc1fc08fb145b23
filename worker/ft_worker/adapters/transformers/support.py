"""Which trainings can be resumed exactly. Any other runs as it would under torchrun, with heartbeats."""

import sys
from typing import Any

from torch.distributed.tensor import DTensor

from ft_worker import collectives
from ft_worker.adapters import unresumable
from ft_worker.adapters.transformers import private
from ft_worker.monitor.client import RankMonitorClient

_DISTRIBUTED_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU")
# These update the weights during the backward pass, with state that their `state_dict` does not have.
_HOLLOW_OPTIMIZERS = ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo")


def problem_with(trainer: Any, *, is_trial: bool) -> str | None:
    """What is known before `train` is called. It is the same on all ranks, and asks none of them."""
    if not private.is_supported(version := sys.modules["transformers"].__version__):
        versions = " to ".join(f"{major}.{minor}" for major, minor in (private.OLDEST, private.NEWEST))
        return f"transformers is {version}, and the supported versions are {versions}"
    if is_trial:
        return "it is a trial of a hyperparameter search"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may start it again with other batches"
    if (kind := trainer.accelerator.distributed_type.value) not in _DISTRIBUTED_TYPES:
        return f"Accelerate's distributed type {kind} is not supported"
    if private.has_own_loop(trainer):
        return f"{type(trainer).__name__} has a training loop of its own"
    if (used := trainer.args.world_size) != collectives.world_size():
        return f"the Trainer uses {used} of the job's {collectives.world_size()} ranks"
    return None


def problem_once_prepared(trainer: Any) -> str | None:
    if (name := type(private.real_optimizer(trainer)).__name__) in _HOLLOW_OPTIMIZERS:
        return f"{name} does not give its state"
    if getattr(trainer.model, "is_quantized", False):
        return "the model is quantized"
    if any(isinstance(each, DTensor) for each in trainer.model.parameters()):
        return "the model is sharded"
    return None


def go_on_unsaved(monitor: RankMonitorClient, problem: str) -> None:
    unresumable.go_on_unsaved(monitor, f"trainer.train sends heartbeats, but is not saved or resumed: {problem}.")
