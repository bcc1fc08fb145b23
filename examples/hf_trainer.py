"""Fine-tunes a language model with Hugging Face's `Trainer`. Nothing in it knows of `ft_launcher`.

    ft_launcher --nproc-per-node 2 examples/hf_trainer.py

The text is the Python language reference, which comes with Python.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

LENGTH = 32  # tokens in a sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = [token for name in sorted(topics) for token in tokenizer.encode(topics[name], verbose=False)]
    rows = torch.tensor(tokens[: (options.samples + 8) * LENGTH]).view(-1, LENGTH)
    samples = [{"input_ids": row, "labels": row} for row in rows]

    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(options.model),
        TrainingArguments(
            "outputs/hf_trainer",
            num_train_epochs=options.epochs,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            warmup_steps=2,
            logging_steps=3,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_only_model=True,
            save_total_limit=1,
            load_best_model_at_end=True,
            ddp_find_unused_parameters=False,
            use_cpu=not torch.cuda.is_available(),
            disable_tqdm=True,
        ),
        train_dataset=samples[8:],
        eval_dataset=samples[:8],
    )
    result, metrics = trainer.train(), trainer.evaluate()
    if trainer.is_world_process_zero():
        digest = hashlib.sha256()
        for weights in trainer.model.parameters():
            digest.update(weights.detach().float().cpu().numpy())
        print(
            f"training loss {result.training_loss}, validation loss {metrics['eval_loss']}, {digest.hexdigest()[:16]}"
        )


if __name__ == "__main__":
    main()
