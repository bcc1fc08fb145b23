"""What the two unchanged scripts note for a test, and the faults that they cause, each once."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch.distributed as dist


def _note(**fields):
    with open("notes.jsonl", "a") as file:
        print(json.dumps(fields), file=file)


def note_step(step, settings):
    rank = dist.get_rank() if dist.is_initialized() else 0
    _note(kind="step", rank=rank, step=step)
    if (name := settings.get("faults", {}).get(where := f"{rank} {step}")) and not Path(where).exists():
        Path(where).touch()
        os.kill(os.getpid(), signal.Signals[name])


def note_end(model, step, **more):
    weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest()
    is_finite = all(each.isfinite().all() for each in model.parameters())
    _note(kind="done", step=step, weights=weights, is_finite=is_finite, **more)
