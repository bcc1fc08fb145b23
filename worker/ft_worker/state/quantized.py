"""Weights that bitsandbytes has quantized. Nothing trains them, so they are not saved, only known by a digest.

Its layers cannot load their own `state_dict`, and on some CPUs asking for it changes them.
"""

import contextlib
import copy
import sys
from functools import partial
from typing import Any

import torch
import xxhash

from ft_worker import torch_private
from ft_worker.state.placement import digest_of
from ft_worker.state.stateful import ModuleStateful, Stateful, is_instance, named_like

CACHES = ("state", "quant_state")  # attributes in which a layer keeps what its weight has


def is_layer(module: torch.nn.Module) -> bool:
    weight = dict(torch_private.state_tables(module)[0].items()).get("weight")
    return any(is_instance(weight, "bitsandbytes.nn.modules", each) for each in ("Params4bit", "Int8Params"))


def layers_of(model: torch.nn.Module) -> list[Any]:
    return list(filter(is_layer, model.modules()))


def problem(model: torch.nn.Module) -> str:
    """Say why the state of a quantized model cannot be put back, or return ""."""
    layers = layers_of(model)
    is_parametrized = (type(each).__module__ == "bitsandbytes.nn.parametrize" for each in model.modules())
    if (getattr(model, "is_quantized", False) and not layers) or any(is_parametrized):
        return "the model is quantized, and not with the layers of bitsandbytes"
    return "the model trains weights that bitsandbytes quantizes" * any(each.weight.requires_grad for each in layers)


def without_weights(owner: Any) -> Any:
    """Return what to call `state_dict` and `load_state_dict` on. That is `owner`, unless it has quantized layers."""
    layers = layers_of(owner) if "bitsandbytes" in sys.modules and isinstance(owner, torch.nn.Module) else []
    return _OtherWeights(owner, layers) if layers else owner


def digest(model: torch.nn.Module) -> int | None:
    """Return a digest of the quantized weights and of how they are decoded, or None if there are none."""
    if not (layers := [each for each in layers_of(model) if not each.weight.is_meta]):
        return None
    tensors, settings, means = [each.weight.data for each in layers], list[object](), 0.0
    for layer in layers:
        if (state := getattr(layer.weight, "quant_state", None)) is None:
            held = getattr(layer.weight, "SCB", None), getattr(getattr(layer, "state", None), "SCB", None)
            tensors += [each for each in held if each is not None][:1]  # the first forward pass moves the scales
            settings.append(getattr(getattr(layer, "state", None), "threshold", None))
            continue
        settings.append((state.quant_type, state.blocksize, state.nested))
        if state.nested:  # its scales are coded around their mean, whose last bits depend on the device
            means += float(state.offset)
        else:
            tensors.append(state.absmax)
    return xxhash.xxh3_64_intdigest(f"{digest_of(tensors)} {settings} {means:.3g}".encode())


class _OtherWeights(ModuleStateful):
    def __init__(self, model: torch.nn.Module, layers: list[Any]) -> None:
        super().__init__(model)
        self._layers = layers

    def state_dict(self) -> Any:
        return self.with_first_keys(self._live_state_dict())

    def _live_state_dict(self) -> Any:
        with contextlib.ExitStack() as undo:
            for layer in self._layers:
                undo.enter_context(torch_private.saving_with(layer, partial(_save_bias, layer)))
            return self.owner.state_dict()

    def load_state_dict(self, state: Any) -> None:
        state = named_like(state, live := self._live_state_dict())
        if different := state.keys() ^ live.keys():
            raise ValueError(f"only one of the two models has {min(different)!r}")
        self.owner.load_state_dict(state, strict=False)


def _save_bias(layer: Any, destination: dict[str, torch.Tensor], prefix: str, _keep_vars: bool) -> None:
    if (bias := getattr(layer, "bias", None)) is not None:
        destination[f"{prefix}bias"] = bias.detach()


class RepackedWeights(Stateful):
    """On a CPU with AVX512-BF16, an evaluation packs a 4-bit layer anew and rounds its scales, so that one is saved."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__([each.weight for each in layers_of(model)])

    def state_dict(self) -> Any:
        return {
            number: (weight.data, _as_table(weight.quant_state))
            for number, weight in enumerate(self.owner)
            if hasattr(getattr(weight, "quant_state", None), "original_qshape")
        }

    def load_state_dict(self, state: Any) -> None:
        for number, (data, table) in state.items():
            self.owner[number].data = data
            _fill(self.owner[number].quant_state, table)


def _as_table(state: Any) -> dict[str, Any]:
    return {key: _as_table(value) if type(value) is type(state) else value for key, value in vars(state).items()}


def _fill(state: Any, table: dict[str, Any]) -> Any:
    values = {key: _fill(copy.copy(state), value) if type(value) is dict else value for key, value in table.items()}
    vars(state).clear()
    vars(state).update(values)
    return state
