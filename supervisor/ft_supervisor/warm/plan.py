"""Decides, before the script starts, what the template preloads.

The rule: the template imports the modules of the known libraries wherever the script imports them, the script's leading
imports that pass a trial, and the modules that the user names. Where the script may change a variable before an import,
a known library has a trial too, and is left out if it reads that variable.
"""

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass

from ft_supervisor import torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.warm.libraries import is_library, top_of, with_parents
from ft_supervisor.warm.script_reader import ANYTHING, SEED, Import, ScriptReader
from ft_worker.startup import script

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_KNOWN_LIBRARIES = {
    *("numpy", "torch", "torchmetrics", *_LIGHTNING),
    *("transformers", "accelerate", "datasets", "peft", "wandb", "ft_worker"),
}
# The beginnings of variables that torch reads when it uses them, and never while it is imported.
READ_ON_USE = (
    *("CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG", "NCCL_", "TORCH_NCCL_", "GLOO_", "TORCH_HOME"),
    *("MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "WANDB_", "HF_", "TOKENIZERS_PARALLELISM"),
)


@dataclass
class Plan:
    imports: list[Import]
    first_folders: list[str]  # that the script puts at the front of `sys.path`


def make_plan(spec: JobSpec, python_path: str) -> Plan:
    """Raise RecursionError if the source is too deeply nested to be read."""
    program, named = spec.program, spec.settings.preload
    # wandb makes temporary folders when it is imported, unless its adapter puts them off.
    known = _KNOWN_LIBRARIES - ({"wandb"} - set(spec.settings.adapters))
    first = script.first_path_entry(program.command([])[2:])
    path = [*first, *filter(None, python_path.split(os.pathsep)), *sys.path[len(first) :]]
    own_package = top_of(program.target) if program.kind == "module" else ""
    reader = ScriptReader(path, "" if own_package in known else own_package)
    if program.kind == "run_path":
        reader.add_import("torch.distributed.elastic.multiprocessing.errors")
    (reader.read_module if program.kind == "module" else reader.read_script)(program.target)
    for name in _imported_unasked(reader.imports):
        reader.add_import(name)
    missing = [name for name in named if not ((found := reader.find(top_of(name))) and is_library(found))]
    for name in named:
        if name not in missing:
            reader.add_import(name)
    imports = []
    for each in reader.imports.values():
        if any(name in with_parents(each.name) or each.name in with_parents(name) for name in named):
            pass  # the user vouches for it
        elif each.is_leading:
            each.needs_trial = top_of(each.name) not in (*known, *sys.stdlib_module_names)
        elif top_of(each.name) in known:
            _add_changes(each, reader.changes_before(each.name))
        else:
            continue
        imports.append(each)
    imports += [Import(name, why_not="--ft-preload names it, but it is not an installed library") for name in missing]
    return Plan(imports, reader.first_folders)


def _imported_unasked(imports: Collection[str]) -> list[str]:
    """Return what libraries import on the way to a first step. Our adapters need what `Run` needs."""
    has_adapter = any(each in imports for each in (*_LIGHTNING, "transformers.Trainer"))
    has_torch = any(each in imports for each in ("torch", *_LIGHTNING, "transformers", "ft_worker.Run"))
    return [*torch_private.LAZY_MODULES] * has_torch + ["ft_worker.Run"] * has_adapter


def _add_changes(source: Import, places: dict[str, str]) -> None:
    source.seeded_at = places.pop(SEED, "")
    if place := places.get(ANYTHING):
        source.why_not = f"{place} may change the environment or sys.path first, in a way that the source does not show"
    is_torchs = top_of(source.name) in ("numpy", "torch", "ft_worker")
    source.unknown = {key: place for key, place in places.items() if not (is_torchs and key.startswith(READ_ON_USE))}
    source.needs_trial = bool(source.unknown)
