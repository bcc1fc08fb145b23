"""What the template preloads besides the script's header, and what it must not. It outlives any one template."""

from dataclasses import dataclass, field
from typing import Any

Changes = dict[str, str | None]  # to the environment. None removes a variable

# The beginnings of variables that torch and its libraries do not read while they are imported.
READ_ON_USE = (
    *("CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG", "NCCL_", "TORCH_NCCL_", "GLOO_"),
    *("MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "WANDB_", "TOKENIZERS_PARALLELISM"),
    "TORCHINDUCTOR_CACHE_DIR",  # torch sets it, also when a library that is not preloaded imports its compiler
)
_MOST_LEARNED = 2000


@dataclass
class Import:
    module: str
    changes: Changes  # those that the script has made by the time it gets here
    names: list[str] = field(default_factory=list)
    is_in_header: bool = False
    varying: list[str] = field(default_factory=list)  # variables in which the ranks' changes differ


@dataclass
class Plan:
    excluded: list[str] = field(default_factory=list)
    corrections: dict[str, Changes] = field(default_factory=dict)  # by module: what a rank found instead
    learned: dict[str, Import] = field(default_factory=dict)

    def learn(self, module: str, changes: Changes) -> bool:
        """Note that a rank has imported `module`, and return whether that is news."""
        if known := self.learned.get(module):
            differing = {key for key, _ in known.changes.items() ^ changes.items()}.difference(known.varying)
            known.varying += sorted(differing)
            return bool(differing)
        if len(self.learned) < _MOST_LEARNED:
            self.learned[module] = Import(module, changes)
        return module in self.learned

    def correct(self, module: str, changes: Changes) -> None:
        """A rank reached `module` in another setting than the template. Believe the rank once, then give up on it."""
        if changes and module not in self.corrections:
            self.corrections[module] = changes
        else:
            self.exclude(module)

    def exclude(self, module: str) -> None:
        if module not in self.excluded:
            self.excluded.append(module)


def checked_changes(value: dict[str, Any]) -> Changes:
    for key, item in value.items():
        if not key or "=" in key or not isinstance(item, str | None) or "\0" in f"{key}{item}":
            raise ValueError("its changes are not environment variables")
    return value
