"""What torch, Lightning and torchmetrics need in order to be preloaded."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator

from ft_supervisor import torch_private
from ft_supervisor.warm.import_safety import call_in_fork
from ft_worker.startup.import_callbacks import when_imported

_LIGHTNINGS_RANK = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
# When it is imported, each of these modules sets `rank_zero_only.rank` from the first of its variables that is set.
RANK_READERS = {
    **{f"{package}.utilities.rank_zero": _LIGHTNINGS_RANK for package in ("lightning.fabric", "lightning_fabric")},
    "torchmetrics.utilities.prints": ("LOCAL_RANK",),
}
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class LibraryPatches:
    """Make one in the template before it imports a library.

    A library may ask for the GPUs while it is imported, as Lightning does. torch then asks NVML instead of CUDA, and
    does so in a throwaway fork, since NVML too leaves behind what a forked rank cannot use.
    """

    def __init__(self) -> None:
        self._may_be_forked, self._users_choice = True, os.environ.get(_ASK_NVML)
        self._answers: dict[object, str] = {}
        os.environ[_ASK_NVML] = "1"
        when_imported("torch.cuda", lambda _: torch_private.route_device_queries(self._ask))
        when_imported(torch_private.COMPILER_MODULES[-1], lambda _: torch_private.hash_torchs_source())

    def become_rank(self) -> None:
        self._may_be_forked = False
        if not {"lightning.fabric", "lightning_fabric"} & sys.modules.keys():  # whose import sets the variable too
            os.environ.pop(_ASK_NVML, None)
            os.environ.update({} if self._users_choice is None else {_ASK_NVML: self._users_choice})
        for name in RANK_READERS.keys() & sys.modules.keys():
            rank = next((os.environ[key] for key in RANK_READERS[name] if key in os.environ), "0")
            sys.modules[name].rank_zero_only.rank = int(rank)

    @contextlib.contextmanager
    def keeping_cuda_unstarted(self) -> Iterator[None]:
        """Go on asking in a throwaway fork during a rank's set-up, which often calls `torch.cuda.is_available`."""
        self._may_be_forked = True
        yield
        self._may_be_forked = False

    def _ask(self, query: Callable[[], object]) -> object:
        if not self._may_be_forked:
            return query()
        if (key := (query, os.environ.get("CUDA_VISIBLE_DEVICES"))) not in self._answers:
            self._answers[key] = call_in_fork(lambda: json.dumps(query()))[0]
        answer = self._answers[key]
        return json.loads(answer) if answer else query()  # a query that failed in the fork raises its error here
