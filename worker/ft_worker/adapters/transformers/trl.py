"""What is particular to TRL's trainers.

Their buffered generations, counters and metrics are saved as any subclass's attributes are, and so is a reference model
once the training has changed it.
"""

from typing import Any

import torch
import xxhash

from ft_worker.state import quantized
from ft_worker.state.placement import digest_of, is_plain
from ft_worker.state.stateful import unwrapped

_OTHER_MODELS = ("ref_model", "teacher_model", "reward_funcs")
# By the argument that turns it on.
_GENERATORS = {"use_vllm": "vLLM", "use_transformers_continuous_batching": "continuous batching"}


def problem(trainer: Any) -> str:
    """Say why its next completions could differ after a resume, or return ""."""
    used = (name for argument, name in _GENERATORS.items() if getattr(trainer.args, argument, False))
    return next((f"it generates with {name}, whose state cannot be saved" for name in used), "")


def digests(trainer: Any) -> dict[str, int]:
    """Return a digest of each further model that the loss depends on. A restarted script loads those again."""
    found = {}
    for name in _OTHER_MODELS if _is_trls(trainer) else ():
        held = getattr(trainer, name, None)
        models = [each for each in (held if type(held) is list else [held]) if isinstance(each, torch.nn.Module)]
        if models := [each for each in models if unwrapped(each) is not unwrapped(trainer.model)]:
            weights = [each for model in models for each in model.parameters() if is_plain(each) and not each.is_meta]
            text = f"{digest_of(weights)} {[*map(quantized.digest, models)]}"
            found[f"the digest of {name}"] = xxhash.xxh3_64_intdigest(text.encode())
    return found


def unsaved_attributes(trainer: Any) -> set[str]:
    """`_logs` only fills a table of the last completions. For a model that sees images, it holds those too."""
    return {"_logs"} if _is_trls(trainer) and getattr(trainer, "_is_vlm", False) else set()


def _is_trls(trainer: Any) -> bool:
    return any(each.__module__.startswith("trl.") for each in type(trainer).__mro__)
