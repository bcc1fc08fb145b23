"""An ordinary `Trainer` script that fine-tunes a language model. It knows no launcher, and resumes from its last
checkpoint. The text is the Python language reference, which comes with Python.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from marks import digest_if_wanted, stage_done, step_done
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

SAMPLES, LENGTH, STEPS, FOLDER = 512, 32, 100, "saved"

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--save-at", type=int, help="the step after which it saves")
options = parser.parse_args()


class Marks(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        stage_done("wrap")

    def on_step_begin(self, *_: object, **__: object) -> None:
        stage_done("load")

    def on_step_end(self, arguments: TrainingArguments, state: object, control: object, **__: object) -> None:
        step_done(arguments.process_index, arguments.world_size, state.global_step)
        digest_if_wanted(arguments.process_index, state.global_step, model)
        control.should_save = state.global_step == options.save_at


stage_done("script")
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = [token for name in sorted(topics) for token in tokenizer.encode(topics[name], verbose=False)]
samples = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[: SAMPLES * LENGTH]).view(-1, LENGTH)]
stage_done("setup")
model = AutoModelForCausalLM.from_pretrained(options.model)
stage_done("model")
arguments = TrainingArguments(
    FOLDER,
    max_steps=STEPS,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_strategy="no",
    ddp_find_unused_parameters=False,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)
stage_done("group")
trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Marks()])
stage_done("train")
trainer.train(resume_from_checkpoint=get_last_checkpoint(FOLDER) if os.path.isdir(FOLDER) else None)
