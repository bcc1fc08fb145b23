"""The large job under `Run`, with its default settings."""

import process_group
from large import Training, options, set_up
from marks import stage_done

import ft_worker as ft

stage_done("script")
training = Training(process_group.join, set_up() if options.setup_first else None)
with ft.Run("checkpoints", training.parts) as run:
    stage_done("load")
    for _ in run.epochs(1):
        for batch in run.batches(training.loader()):
            training.step(batch)
