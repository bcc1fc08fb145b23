"""Keeps, beside a training's checkpoints, all that `save_pretrained` would write but for the weights.

That is the configuration, the tokenizer and a `Recipe`, from which `ftctl export` makes a folder that `from_pretrained`
or PEFT loads. Only the live model can say which of its weights go where.
"""

import contextlib
import copy
import os
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import msgspec
import torch

from ft_worker.protocol import files
from ft_worker.state import quantized, rng
from ft_worker.state.stateful import is_instance, unwrapped

FOLDER, RECIPE = "pretrained", "recipe.json"
WEIGHTS = "model.safetensors"


class Recipe(msgspec.Struct):
    weights: dict[str, dict[str, str]] = {}  # for each file, by the names in it: the keys in the model's state
    model_class: str = ""  # of a whole model, if it is one of transformers' own
    problem: str = ""  # why there can be no export


def keep(trainer: Any, checkpoints: Path, *, is_restart: bool) -> None:
    """Call it on rank 0. `is_restart` says that the state was saved by this launch, and so with these settings.

    The recipe is written last, and nothing here may end a training or change its course.
    """
    folder, generators = checkpoints / FOLDER, rng.capture()
    if is_restart and os.path.exists(folder / RECIPE):
        return
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            recipe = _save_all_but_weights(trainer, folder)
    except OSError:
        return  # the next attempt tries again
    except Exception as error:
        recipe = Recipe(problem=f"saving its configuration raised {error!r}")
    finally:
        rng.restore(generators)
    with contextlib.suppress(OSError):
        files.write_atomically(folder / RECIPE, msgspec.json.encode(recipe), is_private=False)


def _save_all_but_weights(trainer: Any, folder: Path) -> Recipe:
    model = unwrapped(trainer.model)
    state = quantized.without_weights(model).state_dict()
    if isinstance(getattr(model, "peft_config", None), dict) and model.peft_config:
        recipe = _save_adapters(model, state, folder)
    elif quantized.layers_of(model):
        return Recipe(problem="its quantized weights are not saved")
    elif is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        recipe = _save_model(model, state, folder)
    else:
        return Recipe(problem=f"{type(model).__name__} is neither one of transformers' models nor one of PEFT's")
    for each in trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None):
        if each is not None and hasattr(each, "save_pretrained"):
            each.save_pretrained(folder)
            break
    return recipe


def _save_model(model: Any, state: dict[str, Any], folder: Path) -> Recipe:
    config, kind = copy.deepcopy(model.config), type(model)
    config.dtype, config.architectures = model.dtype, [kind.__name__]
    if model._auto_class is not None:  # its code came with it
        sys.modules["transformers.dynamic_module_utils"].custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    tied = getattr(model, "all_tied_weights_keys", {}).items()
    copies = {key for key, source in tied if _memory_of(state.get(key)) == _memory_of(state.get(source))}
    names = {key: key for key, each in state.items() if isinstance(each, torch.Tensor) and key not in copies}
    return Recipe({WEIGHTS: names}, kind.__name__ * kind.__module__.startswith("transformers."))


def _save_adapters(model: Any, state: dict[str, Any], folder: Path) -> Recipe:
    """PEFT's own model has a folder for each adapter but "default". One of transformers' has only its active one."""
    peft, recipe = sys.modules["peft"], Recipe()
    is_pefts = isinstance(model, peft.PeftModel)
    base, prefix = (model.get_base_model(), "") if is_pefts else (model, "base_model.model.")
    keys = {_memory_of(each): key for key, each in reversed(state.items())}
    trained = {key for each in model.parameters() if each.requires_grad and (key := keys.get(_memory_of(each)))}
    for adapter in model.peft_config if is_pefts else model.active_adapters()[:1]:
        config, names = copy.deepcopy(model.peft_config[adapter]), {}
        tensors = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=_is_resized(base, config))
        for name, tensor in tensors.items():
            # For a soft prompt it gives a copy.
            equal = (key for key in trained if state[key].shape == tensor.shape and torch.equal(state[key], tensor))
            if key := keys.get(_memory_of(tensor)) or (config.is_prompt_learning and next(equal, None)):
                names[prefix + name] = key
            else:
                return Recipe(problem=f"PEFT computes {name!r} from the live model")
        subfolder = adapter if is_pefts and adapter != "default" else ""
        recipe.weights[os.path.join(subfolder, "adapter_model.safetensors")] = names
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.inference_mode = True
        config.save_pretrained(str(folder / subfolder), auto_mapping_dict=None if config.task_type else origin)
    # PEFT does not save the weights of the base that a script has unfrozen, but it loads them.
    unfrozen = trained.difference(*(each.values() for each in recipe.weights.values()))
    for names in recipe.weights.values():
        names.update({f"{prefix}{key}": key for key in sorted(unfrozen)})
    return recipe


def _is_resized(base: Any, adapter_config: Any) -> bool:
    """Whether the vocabulary may differ from that of the model's files. PEFT would ask the Hub."""
    name, size = adapter_config.base_model_name_or_path, getattr(getattr(base, "config", None), "vocab_size", None)
    if not (name and size):
        return False
    try:
        return bool(type(base.config).from_pretrained(name, local_files_only=True).vocab_size != size)
    except OSError:
        return True


def _memory_of(value: Any) -> object:
    return (value.device, value.data_ptr(), value.shape) if isinstance(value, torch.Tensor) else id(value)
