"""A `Trainer` script that runs on transformers 4 and 5, and knows nothing of the launcher.

Its argument is JSON: "faults" has a signal's name by rank and step, and "arguments" are for `TrainingArguments`.
A "patience" adds an early stop. A "bad_sample" holds NaN, and with "saves" Trainer saves in each step.
"""

import json
import sys

import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from unchanged_notes import note_end, note_step

SETTINGS = json.loads(sys.argv[1])


class Notes(TrainerCallback):
    def on_pre_optimizer_step(self, _args, state, *_, **__):
        note_step(state.global_step + 1, SETTINGS)


set_seed(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (80, 6))]
if "bad_sample" in SETTINGS:
    data = [{"inputs_embeds": torch.randn(6, 8), "labels": each["labels"]} for each in data[:64]]
    data[SETTINGS["bad_sample"]]["inputs_embeds"][2, 2] = torch.nan
usual = {"max_steps": 24, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.05}
usual |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
usual |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1} if SETTINGS.get("saves") else {}
arguments = TrainingArguments("out", **usual | SETTINGS.get("arguments", {}))
trainer = Trainer(model, args=arguments, train_dataset=data, eval_dataset=data[:4], callbacks=[Notes()])
if "patience" in SETTINGS:
    trainer.add_callback(EarlyStoppingCallback(SETTINGS["patience"]))
note_end(model, trainer.train().global_step)
