"""The large job under NVIDIA's in-process restart. A set-up that comes first is done once, also by each spare."""

import inprocess_restart
import torch
from large import Training, options, set_up
from nvidia_resiliency_ext import inprocess

early = set_up() if options.setup_first else None


def train(call: inprocess.CallWrapper = None) -> None:
    def join() -> torch.device:
        inprocess_restart.join(call)
        return torch.device("cpu")

    Training(join, early).resume_and_train(call.iteration, call.ping)


inprocess_restart.run(train)
