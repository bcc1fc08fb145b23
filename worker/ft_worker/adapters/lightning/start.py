"""How a Lightning fit sets out."""

from typing import Any

from torch.utils.data import DataLoader

from ft_worker import torch_private
from ft_worker.adapters.start import Start, start_of


def start_of_fit(trainer: Any, module: Any, data: Any, ckpt_path: Any) -> Start:
    """`data` is the data module or the training loader, where the script has given one."""
    module = torch_private.unwrap(module)
    settings = {
        "module": getattr(module, "hparams", {}),
        "data": getattr(data, "hparams", {}),
        **{name: getattr(trainer, name, None) for name in ("accumulate_grad_batches", "limit_train_batches")},
    }
    hints = [trainer.max_epochs, trainer.max_steps, trainer.default_root_dir]
    hints += [getattr(each, "ft_own", None) for each in trainer.loggers]
    hints += [getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in ("dirpath", "filename")]
    return start_of(
        module, settings, [module, data, data.dataset if isinstance(data, DataLoader) else None], hints, ckpt_path
    )
