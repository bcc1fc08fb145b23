"""`train.py` with `Run` in place of its checkpoint code. It resumes from a snapshot, and saves when it is stopped.

ft_launcher --nproc-per-node 2 examples/fsdp_from_yaml/train_with_run.py [config.yaml]
"""

from trainer import Trainer, main

import ft_worker as ft


def train(trainer: Trainer) -> None:
    state = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.scheduler}
    with ft.Run(trainer.output / "checkpoints", state, save_every=trainer.settings["save_every"]) as run:
        for _ in run.epochs(trainer.settings["epochs"]):
            for batch in run.batches(trainer.loader):
                trainer.take_step(run.step + 1, *batch)


if __name__ == "__main__":
    main(train)
