"""A training loop with Hugging Face's Accelerate. Nothing in it knows of `ft_launcher`.

    ft_launcher --nproc-per-node 2 --max-restarts 10 examples/accelerate_loop.py

It gets warm restarts and hang detection, and resumes as it would anywhere: from its own last `save_state`.
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 4
FOLDER = Path("outputs/accelerate_loop")


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    set_seed(0)
    inputs = torch.randn(256, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=8, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)

    finished = max((int(each.parent.name) for each in FOLDER.glob("*/whole")), default=0)
    if finished:
        accelerator.load_state(FOLDER / str(finished))
    for epoch in range(finished, EPOCHS):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(FOLDER / str(epoch + 1))
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:  # only now, so that a restart never loads half a save
            (FOLDER / str(epoch + 1) / "whole").touch()
    accelerator.print(f"sum of the weights {sum(each.sum().item() for each in model.parameters())}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
