"""FSDP from a YAML config, as written for torchrun. It resumes from its own checkpoints, and redoes the steps since.

ft_launcher --nproc-per-node 2 --max-restarts 10 examples/fsdp_from_yaml/train.py [config.yaml]
"""

from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from trainer import Trainer, log, main


def state_of(trainer: Trainer) -> dict[str, Any]:
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": trainer.scheduler.state_dict()}


def resume(trainer: Trainer) -> int:
    """Return the number of steps that are done. DCP writes `.metadata` last."""
    whole = sorted(trainer.output.glob("step-*/.metadata"))
    if not whole:
        return 0
    dcp.load(state := state_of(trainer), checkpoint_id=whole[-1].parent)
    set_state_dict(
        trainer.model, trainer.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    trainer.scheduler.load_state_dict(state["scheduler"])
    log.info("loaded %s", whole[-1].parent.name)
    return int(whole[-1].parent.name.removeprefix("step-"))


def train(trainer: Trainer) -> None:
    done, step = resume(trainer), 0
    for epoch in range(trainer.settings["epochs"]):
        trainer.sampler.set_epoch(epoch)
        for batch in trainer.loader:
            step += 1
            if step <= done:
                continue
            trainer.take_step(step, *batch)
            if step % trainer.settings["save_every"] == 0:
                dcp.save(state_of(trainer), checkpoint_id=trainer.output / f"step-{step:08}")


if __name__ == "__main__":
    main(train)
