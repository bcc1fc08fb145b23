"""Small trainings with Hugging Face's Trainer, in many set-ups. As a script it runs two, with faults in them."""

import hashlib
import itertools
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    default_data_collator,
    set_seed,
)

ROWS = torch.randint(32, (64, 6), generator=torch.Generator().manual_seed(0))


class Texts(Dataset):
    """It reads its rows on first use."""

    def __init__(self, length):
        self.length, self.is_read, self.rows = length, False, None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        LOADED.append(index)
        if not self.is_read:
            self.is_read, self.rows = True, ROWS
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


class Stream(IterableDataset):
    """Its order depends on how many passes it has begun."""

    def __init__(self, length=9):
        self.length, self.passes = length, 0

    def __iter__(self):
        self.passes += 1
        for row in ROWS[self.passes :][: self.length]:
            yield {"input_ids": row, "labels": row}


def shuffled_stream(length=22):
    from datasets import Dataset

    def load(row):
        LOADED.append(row["id"])
        return {"input_ids": ROWS[row["id"] % 64], "labels": ROWS[row["id"] % 64]}

    rows = Dataset.from_dict({"id": range(length)}).to_iterable_dataset(2)
    return rows.shuffle(1, buffer_size=8).map(load, remove_columns="id")


class Masker:
    """Draws from the global stream, or from a generator that it makes on first use, as transformers' masking does."""

    def __init__(self, seed=None):
        self.seed, self.generator, self.pid = seed, None, None

    def __call__(self, samples):
        if self.seed and self.pid != os.getpid():
            self.generator, self.pid = torch.Generator().manual_seed(self.seed), os.getpid()
        batch = default_data_collator(samples)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(6, generator=self.generator) > 0.3)}


class Meddler(TrainerCallback):
    """It draws random numbers, changes and freezes weights, and keeps state in plain attributes."""

    def __init__(self):
        self.losses, self.drift, self.noise = [], 0.0, np.random.default_rng(1)
        self.is_epoch_new, self.waiting = False, []  # at each boundary they are as they are now

    def on_train_begin(self, *_, model, **__):
        self.pid = os.getpid()
        self.averages = [(each, each.detach().clone()) for each in model.transformer.wpe.parameters()]

    def on_epoch_begin(self, _args, state, _control, model, **_):
        model.transformer.ln_f.bias.data += torch.rand(8) * self.drift
        model.transformer.ln_f.weight.requires_grad_(state.epoch == 0)
        self.is_epoch_new = True
        self.waiting.append(1.0)

    def on_step_end(self, _args, state, control, **_):
        self.drift += random.random() + self.noise.random() + self.is_epoch_new + sum(self.waiting)
        self.is_epoch_new = False
        self.waiting.clear()
        for weights, average in self.averages:
            weights.data.lerp_(average.lerp_(weights.data, 0.5), 0.1)
        control.should_epoch_stop = state.global_step == 2

    def on_log(self, *_, logs, **__):
        self.losses.append(logs.get("loss"))

    def on_train_end(self, *_, model, **__):
        model.transformer.ln_f.bias.data += self.drift


class Unfreezer(TrainerCallback):
    """It adds a group at the start of an epoch and another amid one, and extends the scheduler to them."""

    def on_init_end(self, *_, model, **__):
        model.transformer.h.requires_grad_(False)

    def on_epoch_begin(self, _args, state, _control, model, **others):
        if state.epoch == 1:
            self.add(model.transformer.h[0].attn, **others)

    def on_step_end(self, _args, state, _control, model, **others):
        if state.global_step == 2:
            self.add(model.transformer.h[0].mlp, **others)

    def add(self, layer, optimizer, lr_scheduler, **_):
        optimizer.add_param_group({"params": layer.requires_grad_().parameters(), "lr": 0.01})
        lr_scheduler.base_lrs.append(0.01)
        lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])


class Annealing(Seq2SeqTrainer):
    """A subclass with a count of its own, and a loader that Accelerate has not prepared."""

    step = 0

    def get_train_dataloader(self):
        generator = torch.Generator().manual_seed(3)
        return DataLoader(self.train_dataset, 2, shuffle=True, collate_fn=self.data_collator, generator=generator)

    def training_step(self, *arguments, **options):
        self.step += 1
        return super().training_step(*arguments, **options) / self.step


class Streaming(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)


class Jittered(Texts):
    def __init__(self, length):
        super().__init__(length)
        self.transforms = [{"rng": random.Random(1)}]

    def __getitem__(self, index):
        return super().__getitem__((index + self.transforms[0]["rng"].randrange(9)) % 64)


class Replaying(Trainer):
    """It adds the loss on batches of two second loaders, of which Accelerate has prepared one."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.prepared = self.accelerator.prepare(DataLoader(Jittered(7), 2, shuffle=True, collate_fn=Masker()))
        self.old, self.cycle = iter(self.prepared), itertools.cycle(DataLoader(Texts(6), 2, shuffle=True))

    def compute_loss(self, model, inputs, *arguments, **options):
        if (old := next(self.old, None)) is None:
            self.old = iter(self.prepared)
            old = next(self.old)
        more = model(**old).loss + model(**next(self.cycle)).loss
        return super().compute_loss(model, inputs, *arguments, **options) + more


class Striker(TrainerCallback):
    """Calls `strike(event, step)`, which it keeps out of the attributes that are saved."""

    def __init__(self, strike):
        self.strike = strike

    def on_step_begin(self, _args, state, *_, **__):
        self.strike("step", state.global_step + 1)

    def on_pre_optimizer_step(self, _args, state, *_, **__):
        self.strike("update", state.global_step + 1)

    def on_prediction_step(self, _args, state, *_, **__):
        self.strike("evaluation", state.global_step)


LOADED = []
EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}
BEST = EVALUATES | {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}


def with_adalora(model, arguments, **options):
    from peft import AdaLoraConfig, get_peft_model

    class Reallocate(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    budget = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 2, "deltaT": 2, "total_step": 6}
    model = get_peft_model(model, AdaLoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, **budget))
    return Trainer(model, arguments, **options | {"callbacks": [Reallocate(), *options["callbacks"]]})


class Rebuilder(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        block = model.transformer.h[0]
        if state.global_step == 1:
            block.ln_1 = torch.compile(block.ln_1, backend="eager")
        if state.global_step in (1, 4):
            prune.l1_unstructured(block.mlp.c_fc, "weight", 0.2)


def make_trainer(
    folder, strike=None, *, kind=Trainer, data=None, collator=None, callbacks=(), width=8, dtype=None, **arguments
):
    """By default an epoch has five batches, and so three steps of which the last is short."""
    set_seed(1)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": width, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).to(dtype)
    model.loss_type = "ForCausalLM"
    usual = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    usual |= {"learning_rate": 0.05, "warmup_steps": 1, "logging_steps": 2, "save_strategy": "no"}
    usual |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}
    return kind(
        model,
        Seq2SeqTrainingArguments(str(folder), **usual | arguments),
        data_collator=collator,
        train_dataset=Texts(10) if data is None else data,
        eval_dataset=Texts(4),
        callbacks=[*callbacks, *[Striker(strike)] * bool(strike)],
    )


def outcome(trainer, result):
    """Return all that the script could go on to use, but for times."""
    weights = b"".join(each.float().numpy().tobytes() for each in trainer.model.state_dict().values())
    entries = [*trainer.state.log_history, result.metrics]
    callbacks = trainer.callback_handler.callbacks
    return {
        "weights": hashlib.sha256(weights).hexdigest(),
        "result": list(result[:2]),
        "log": [{key: each[key] for key in each if not key.endswith(("_runtime", "_second"))} for each in entries],
        "best": [trainer.state.best_metric, os.path.basename(trainer.state.best_model_checkpoint or "")],
        "checkpoints": sorted(each.name for each in Path(trainer.args.output_dir).glob("checkpoint-*")),
        "callbacks": [[type(each).__name__, getattr(each, "losses", None)] for each in callbacks],
        "random": [random.random(), np.random.rand(), torch.rand(1).item()],
    }


def strike_once(name, event, step):
    """FAULTS has a signal's name, or "hang", by rank, training, event and step."""
    where = f"{os.environ['RANK']} {name} {event} {step}"
    if (fault := json.loads(os.environ["FAULTS"]).get(where)) and not os.path.exists(where):
        Path(where).touch()
        if fault == "hang":
            time.sleep(900)
        os.kill(os.getpid(), signal.Signals[fault])


def run_both(folder, train, strike):
    """One has a dataset and loader workers. The other has a stream, which rank 0 reads for all."""
    settings = {
        "first": BEST | {"data": Texts(20), "collator": Masker(), "dataloader_num_workers": 1},
        "second": {"data": Stream(18), "max_steps": 5, "collator": Masker(4)},
    }
    found = []
    for name, options in settings.items():
        trainer = make_trainer(Path(folder, name), lambda *at, name=name: strike(name, *at), **options)
        result = train(trainer)
        torch.distributed.barrier()  # rank 0 deletes checkpoints at the end
        found.append(outcome(trainer, result))
    return found


if __name__ == "__main__":
    ROWS = ROWS.roll(int(os.environ.get("OTHER_TEXT", 0)), 0)
    found = {"outcome": run_both("supervised", Trainer.train, strike_once)}
    found["clean"] = run_both("clean", Trainer.train.__wrapped__, lambda *_: None)
    Path(f"rank {os.environ['RANK']}.json").write_text(json.dumps(found))
