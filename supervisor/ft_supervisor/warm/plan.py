"""Decides, before the script starts, what the template preloads.

The rule: the template imports the modules of the known libraries wherever the script imports them, the script's leading
imports that pass a trial, and the modules that the user names. Where the script may change a variable before an import,
a known library has a trial too, and is left out if it reads that variable.
"""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ft_supervisor import torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.warm.libraries import is_library, text_of, top_of, with_parents
from ft_supervisor.warm.script_reader import ANYTHING, SEED, Import, ScriptReader
from ft_worker.startup import script

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_WITH_TORCH = ("torch", "torchmetrics", *_LIGHTNING, "accelerate", "peft")
_KNOWN_LIBRARIES = {
    *(*_WITH_TORCH, "numpy", "transformers", "trl", "datasets"),
    *("wandb", "hydra", "omegaconf", "ft_worker"),
}
_TRAINER = re.compile(r"(transformers|trl)\.[\w.]*Trainer")
_COMPILES = re.compile(r"torch[._-]compile\b|(?:model|net|module)\.compile\(")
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
    configuration = _configuration(program.target, program.args)
    targets = re.findall(r"""(?:target_?|class_path)["']?[:=] *["']?(\w[\w.]+\w)""", configuration)
    reader = ScriptReader(path, "" if own_package in known else own_package, ["torch", *dict.fromkeys(targets)])
    if program.kind == "run_path":
        reader.add_import("torch.distributed.elastic.multiprocessing.errors")
    (reader.read_module if program.kind == "module" else reader.read_script)(program.target)
    trainers = list(filter(_TRAINER.fullmatch, reader.imports))
    with_torch = [each for each in (*_WITH_TORCH, *trainers, "ft_worker.Run") if each in reader.imports]
    # After torch, a variable with a computed name can matter to its further modules only if it is one of torch's own.
    is_torch_first = any(ANYTHING not in reader.changes_before(each) for each in with_torch)
    spelled = re.findall(r"\b(?:PY)?TORCH\w+", configuration + text_of(reader.files)) if is_torch_first else None
    unasked = [*torch_private.LAZY_MODULES] if with_torch or "transformers" in reader.imports else []
    unasked += ["ft_worker.Run"] if {*_LIGHTNING, *trainers} & {*with_torch} else []  # for our adapters
    if unasked and spec.settings.compile_once and _may_preload_compiler(configuration + text_of(reader.files)):
        unasked += torch_private.COMPILER_MODULES
    missing = [name for name in named if not ((found := reader.find(top_of(name))) and is_library(found))]
    for name in (*unasked, *(name for name in named if name not in missing)):
        reader.add_import(name)
    imports = []
    for each in reader.imports.values():
        if any(name in with_parents(each.name) or each.name in with_parents(name) for name in named):
            pass  # the user vouches for it
        elif each.is_leading:
            each.needs_trial = top_of(each.name) not in (*known, *sys.stdlib_module_names)
        elif top_of(each.name) in known:
            _add_changes(each, reader.changes_before(each.name), spelled)
        else:
            continue
        imports.append(each)
    imports += [Import(name, why_not="--ft-preload names it, but it is not an installed library") for name in missing]
    return Plan(imports, reader.first_folders)


def _may_preload_compiler(text: str) -> bool:
    return bool(_COMPILES.search(text)) and not any(name in text for name in torch_private.READ_BY_COMPILER_MODULES)


def _configuration(script: str, arguments: Sequence[str]) -> str:
    """Return the arguments, the configuration files that they name, and those in Hydra's usual folders."""
    paths = [Path(each.rpartition("=")[2]) for each in arguments if each.endswith((".yaml", ".yml", ".json", ".toml"))]
    paths += [each for folder in (Path(), Path(script).parent) for each in sorted(folder.glob("conf*/**/*.yaml"))]
    return "\n".join([*arguments, text_of(paths), ""])


def _add_changes(source: Import, places: dict[str, str], spelled: list[str] | None) -> None:
    """`spelled` are torch's variables that the job mentions, or None if torch itself may follow an unknown change."""
    source.seeded_at, is_torchs = places.pop(SEED, ""), top_of(source.name) in ("numpy", "torch", "ft_worker")
    if (place := places.pop(ANYTHING, "")) and is_torchs and spelled is not None:
        places = dict.fromkeys(spelled, place) | places
    elif place:
        source.why_not = f"{place} may change the environment or sys.path first, in a way that the source does not show"
    source.unknown = {key: place for key, place in places.items() if not (is_torchs and key.startswith(READ_ON_USE))}
    source.needs_trial = bool(source.unknown)
