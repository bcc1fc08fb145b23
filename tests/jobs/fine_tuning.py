"""Unchanged fine-tunings with TRL, PEFT and bitsandbytes. It runs those that its arguments name, with faults in them.

Each is then run again with no adapter, and both outcomes go to a file. A later attempt skips those that have one.
"""

import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
from datasets import Dataset, load_from_disk
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    set_seed,
)
from trl import (
    BEMACallback,
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.experimental import cpo, gkd, gmpo, gold, iw_opd, orpo, sdft, sdpo

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz", "\u0120"]  # the last is a space
PROBE = torch.arange(2, 10).unsqueeze(0)
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}
# A round of generation lasts for two steps, so the faults in steps 2 and 6 come in the middle of one.
GENERATES = {"num_generations": 2, "max_completion_length": 5, "num_iterations": 2, "beta": 0.1}
TEACHES_ITSELF = {"num_generations": 2, "max_completion_length": 5, "teacher_model_kind": "ema", "distillation_topk": 4}
SYNCS = {"sync_ref_model": True, "ref_model_sync_steps": 2}


def make_base(folder, seed, **options):
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(WORDS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")
    wrapped.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    wrapped.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    LlamaForCausalLM(LlamaConfig(**sizes, **tokens, **options)).save_pretrained(folder)


def base(folder="base", kind=AutoModelForCausalLM, **quantization):
    options = {"quantization_config": BitsAndBytesConfig(**quantization), "device_map": "cpu"} if quantization else {}
    return kind.from_pretrained(folder, **options, num_labels=1)


def lora(**options):
    options = {"task_type": "CAUSAL_LM", "r": 64, "lora_dropout": 0.1, "target_modules": "all-linear"} | options
    return LoraConfig(**options)  # of this rank, since an 8-bit optimizer keeps small tensors in 32 bits


def data(*columns, length=24):
    generator = random.Random(0)

    def value(column):
        text = " " + " ".join(generator.choices(WORDS[2:-1], k=generator.randint(2, 6)))
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
        return {"label": generator.random() < 0.5, "messages": turns}.get(column, text)

    return Dataset.from_list([{each: value(each) for each in columns} for _ in range(length)])


def reward(completions, **_):
    return [sum(map(ord, each)) % 7 + random.random() for each in completions]


def sft(model=None, peft_config=None, columns=("text",), **arguments):
    return SFTTrainer, SFTConfig, model or base(), columns, {"peft_config": peft_config}, arguments


def with_pairs(kind, config, model=None, options=None, **arguments):
    return kind, config, model or base(), ("prompt", "chosen", "rejected"), options or {}, arguments


def with_prompts(kind, config, options, model=None, **arguments):
    return kind, config, model or base(), ("prompt",), options, arguments


def with_teacher(kind, config, **arguments):
    return kind, config, base(), ("messages",), {"teacher_model": base("other")}, arguments


CASES = {
    "sft-lora": lambda: sft(peft_config=lora(modules_to_save=["lm_head"]), **EVALUATES),
    "sft-packing": lambda: sft(packing=True, packing_strategy="wrapped", max_length=8, neftune_noise_alpha=5),
    "sft-stream": lambda: sft(peft_config=lora(use_dora=True), columns=("prompt", "completion"), is_stream=True),
    "sft-bema": lambda: sft(callbacks=[BEMACallback(update_freq=1)]),
    "4-bit": lambda: sft(base("other", **FOUR_BITS), lora(), optim="paged_adamw_8bit", bf16=True),
    "4-bit-evaluates": lambda: sft(base(**FOUR_BITS), lora(), optim="adamw_8bit", bf16=True, **EVALUATES),
    "8-bit": lambda: sft(base("other", load_in_8bit=True), lora(), optim="paged_lion_32bit", **EVALUATES),
    "dpo": lambda: with_pairs(DPOTrainer, DPOConfig, **SYNCS, **EVALUATES),
    "dpo-4-bit": lambda: with_pairs(
        DPOTrainer, DPOConfig, base(load_in_4bit=True), {"peft_config": lora()}, optim="paged_ademamix_8bit"
    ),
    "dpo-precomputed": lambda: with_pairs(DPOTrainer, DPOConfig, precompute_ref_log_probs=True),
    "reward": lambda: with_pairs(
        RewardTrainer,
        RewardConfig,
        base(kind=AutoModelForSequenceClassification),
        {"peft_config": lora(task_type="SEQ_CLS")},
    ),
    "kto": lambda: (KTOTrainer, KTOConfig, base(), ("prompt", "completion", "label"), {}, {}),
    "grpo": lambda: with_prompts(GRPOTrainer, GRPOConfig, {"reward_funcs": reward}, **GENERATES, **SYNCS, **EVALUATES),
    "grpo-lora": lambda: with_prompts(
        GRPOTrainer, GRPOConfig, {"reward_funcs": reward, "peft_config": lora()}, **GENERATES, is_stream=True
    ),
    "rloo": lambda: with_prompts(RLOOTrainer, RLOOConfig, {"reward_funcs": reward}, **GENERATES),
    "distillation": lambda: with_prompts(
        DistillationTrainer,
        DistillationConfig,
        {"teacher_model": base("other", load_in_8bit=True)},
        max_completion_length=5,
    ),
    "cpo": lambda: with_pairs(cpo.CPOTrainer, cpo.CPOConfig, remove_unused_columns=False),
    "orpo": lambda: with_pairs(orpo.ORPOTrainer, orpo.ORPOConfig, remove_unused_columns=False),
    "gkd": lambda: with_teacher(gkd.GKDTrainer, gkd.GKDConfig, max_new_tokens=4),
    "gold": lambda: with_teacher(gold.GOLDTrainer, gold.GOLDConfig, max_completion_length=4),
    "iw-opd": lambda: with_teacher(iw_opd.IWOPDTrainer, iw_opd.IWOPDConfig, max_completion_length=4),
    "gmpo": lambda: with_prompts(
        gmpo.GMPOTrainer,
        gmpo.GMPOConfig,
        {"reward_funcs": base(kind=AutoModelForSequenceClassification)},
        **GENERATES,
        log_completions=True,
    ),
    "sdft": lambda: (
        sdft.SDFTTrainer,
        sdft.SDFTConfig,
        base(),
        ("prompt", "privileged_context"),
        {"peft_config": lora()},
        TEACHES_ITSELF,
    ),
    "sdpo": lambda: with_prompts(sdpo.SDPOTrainer, sdpo.SDPOConfig, {"reward_funcs": reward}, **TEACHES_ITSELF),
}


class Striker(TrainerCallback):
    """FAULTS has a signal's name by step. The last rank sends it to itself, once."""

    def on_pre_optimizer_step(self, args, state, *_, **__):
        marker = Path(f"{args.output_dir} struck in {state.global_step + 1}")
        fault = json.loads(os.environ["FAULTS"]).get(str(state.global_step + 1))
        if fault and args.process_index == args.world_size - 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.Signals[fault])


def make_trainer(name, folder, *callbacks):
    """An epoch has three steps, or more with generations."""
    set_seed(1)
    kind, config, model, columns, options, arguments = CASES[name]()
    usual = {"max_steps": 7, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 3}
    usual |= {"learning_rate": 0.01, "save_strategy": "no", "bf16": False, "per_device_eval_batch_size": 2}
    usual |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}
    usual |= json.loads(os.environ.get("ARGUMENTS", "{}"))
    train_data = data(*columns, length=8 if "num_generations" in arguments else 24)
    eval_data = data(*columns, length=4)
    if "precompute_ref_log_probs" in arguments:  # the ranks share those through a file beside the data
        train_data = eval_data = load_from_disk("pairs")
    return kind(
        model=model,
        train_dataset=train_data.to_iterable_dataset() if arguments.pop("is_stream", False) else train_data,
        eval_dataset=eval_data,
        processing_class=PreTrainedTokenizerFast.from_pretrained("base"),
        callbacks=[*arguments.pop("callbacks", ()), *callbacks],
        args=config(folder, **usual | arguments),
        **options,
    )


def outcome(trainer, result):
    held = [trainer.model, getattr(trainer, "ref_model", None)]
    held += [getattr(each, "running_model", None) for each in trainer.callback_handler.callbacks]
    tensors = [each.data for model in held if model for each in model.parameters()]
    entries = [*trainer.state.log_history, result.metrics]
    return {
        "weights": hashlib.sha256(b"".join(each.float().numpy().tobytes() for each in tensors)).hexdigest(),
        "log": [repr({key: each[key] for key in each if not key.endswith(("time", "_second"))}) for each in entries],
        "random": [random.random(), torch.rand(1).item()],
    }


def main():
    for name in sys.argv[1:]:
        if not Path(f"{name} 0.json").exists():
            trainer = make_trainer(name, name, Striker())
            found = {"outcome": outcome(trainer, trainer.train())}
            trainer = make_trainer(name, f"clean {name}")
            found["clean"] = outcome(trainer, Trainer.train.__wrapped__(trainer))
            Path(f"{name} {os.environ['RANK']}.json").write_text(json.dumps(found))
            torch.distributed.barrier()


if __name__ == "__main__" and sys.argv[1] == "prepare":
    make_base("base", int(sys.argv[2]))
    make_base("other", 1, attention_bias=True)
    data("prompt", "chosen", "rejected").save_to_disk("pairs")
elif __name__ == "__main__":
    main()
