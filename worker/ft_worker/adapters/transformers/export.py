"""Makes a folder that `from_pretrained` or PEFT loads, from a Trainer's checkpoint and what `pretrained` has kept."""

import importlib
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file

from ft_worker.adapters.transformers.pretrained import FOLDER, RECIPE, WEIGHTS, Recipe
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.errors import CheckpointError


def read_recipe(checkpoint: Path) -> Recipe:
    """Raise CheckpointError, with the reason, if the checkpoint can make no folder."""
    try:
        recipe = msgspec.json.decode((_kept_for(checkpoint) / RECIPE).read_bytes(), type=Recipe)
    except FileNotFoundError:
        raise CheckpointError(f"{checkpoint} has no folder {FOLDER!r} beside it, as a Trainer's has") from None
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{_kept_for(checkpoint) / RECIPE} cannot be read: {error}") from error
    if recipe.problem:
        raise CheckpointError(recipe.problem)
    return recipe


def write_folder(reader: CheckpointReader, rank: int | None, recipe: Recipe, target: Path) -> None:
    wanted = {f"model.{key}" for names in recipe.weights.values() for key in names.values()}
    state, kept = reader.read_state(rank, wanted)["model"], _kept_for(reader.path)
    for name, keys in recipe.weights.items():
        if missing := [key for key in keys.values() if state.get(key) is None]:
            raise CheckpointError(f"{reader.path} has no weight {missing[0]!r}")
        tensors = {each: state[key] for each, key in keys.items()}
        if name == WEIGHTS and recipe.model_class:
            _empty_model(recipe.model_class, kept).save_pretrained(target, state_dict=unshared(tensors))
        else:
            (target / name).parent.mkdir(exist_ok=True)
            save_file(unshared(tensors), target / name, metadata={"format": "pt"})
    for path in kept.rglob("*"):
        if path.is_file() and path != kept / RECIPE:
            (copy := target / path.relative_to(kept)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return them as safetensors takes them: dense, and each in memory of its own."""
    found, seen = {}, set()
    for key, each in tensors.items():
        dense = each.to_dense().contiguous()
        found[key] = dense.clone() if dense.data_ptr() in seen else dense
        seen.add(dense.data_ptr())
    return found


def _empty_model(class_name: str, kept: Path) -> Any:
    """It knows the names and shapes that its weights have in files, which other programs expect."""
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, class_name)
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(kept))


def _kept_for(checkpoint: Path) -> Path:
    return checkpoint.resolve().parent / FOLDER
