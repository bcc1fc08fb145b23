"""Unchanged scripts with TRL, PEFT and bitsandbytes on two ranks, with real faults."""

import json
import subprocess

import pytest

from support.environments import launcher_with, python_with
from support.ftctl import ftctl
from support.harness import JOBS

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

LIBRARIES = "trl", "peft", "bitsandbytes", "datasets"
SCRIPT = JOBS / "fine_tuning.py"


@pytest.fixture
def job(job):
    job.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(job.folder / "home")}
    job.env |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(JOBS), "FAULTS": "{}"}
    python(job, SCRIPT, "prepare", 0)
    return job


def python(job, *arguments):
    command = [python_with(*LIBRARIES), *map(str, arguments)]
    done = subprocess.run(command, cwd=job.folder, env=job.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def launch(job, *cases, flags=()):
    flags = "--ft-run-id", "it", "--ft-snapshot-budget", 100, *flags
    return job.start(*flags, SCRIPT, *cases, launcher=launcher_with(*LIBRARIES))


@pytest.mark.parametrize(
    "cases",
    [
        "sft-lora sft-packing sft-stream sft-bema",
        "4-bit 4-bit-evaluates 8-bit dpo-4-bit",
        "dpo dpo-precomputed reward kto",
        "grpo grpo-lora rloo distillation",
        "cpo orpo gkd gold",
        "iw-opd gmpo sdft sdpo",
    ],
)
def test_a_fine_tuning_that_is_killed_and_stopped_ends_as_one_that_is_left_alone(job, cases):
    """Each launch finishes one of them, and stops in the next."""
    job.env["FAULTS"] = json.dumps({2: "SIGKILL", 5: "SIGTERM"})
    resumes = []
    for code in [75] * len(names := cases.split()) + [0]:
        launch(job, *names).finish(code)
        resumes += [(each["step"], each["origin"].split()[0]) for each in job.events("resumed")]
        assert all(each["is_warm"] for each in job.events("attempt_started"))
        assert not [each for each in ("preloaded", "themselves", "exact", "heartbeats") if each in job.stderr]
    assert resumes[::2] == [(1, "snapshot")] * len(names)
    assert [(step in (5, 6), origin) for step, origin in resumes[1::2]] == [(True, "checkpoint")] * len(names)
    for name in names:
        for rank in range(2):
            found = json.loads((job.folder / f"{name} {rank}.json").read_text())
            assert found["outcome"] == found["clean"], name


@pytest.mark.parametrize(("case", "model"), [("dpo-4-bit", "the quantized weights"), ("kto", "ref_model")])
def test_other_weights_that_are_not_saved_make_another_training(job, case, model):
    job.env["FAULTS"] = json.dumps({2: "SIGTERM"})
    launch(job, case).finish(75)
    python(job, SCRIPT, "prepare", 2)
    launch(job, case).finish(93)
    assert f"another training: the digest of {model} is" in job.stderr


SAME_AS_TRAINERS_OWN = """
import sys, peft, torch, transformers
from fine_tuning import FOUR_BITS, PROBE, base

def logits(folder):
    model = base("other", **FOUR_BITS) if sys.argv[1] == "4-bit" else base()
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(model, folder)(PROBE).logits

step = int(sys.argv[2])
assert torch.equal(logits("exported"), logits(f"{sys.argv[1]}/checkpoint-{step}"))
assert not torch.equal(logits("exported"), logits(f"{sys.argv[1]}/checkpoint-{step - 1}"))
assert transformers.AutoTokenizer.from_pretrained("exported")("ab").input_ids == [2, 3]
peft.AutoPeftModelForCausalLM.from_pretrained("exported")
"""


@pytest.mark.parametrize(("case", "fault", "code"), [("sft-lora", "SIGTERM", 75), ("4-bit", "SIGKILL", 1)])
def test_peft_loads_the_export_of_a_stopped_or_killed_job(job, case, fault, code):
    job.env |= {"FAULTS": json.dumps({4: fault}), "ARGUMENTS": json.dumps({"save_strategy": "steps", "save_steps": 1})}
    launch(job, case, flags=("--max-restarts", 0)).finish(code)
    ftctl("export", job.folder / "logs", job.folder / "exported")
    step = json.loads(ftctl("checkpoints", "list", job.folder / "logs", "--json").stdout)[0]["step"]
    launch(job, case).finish()  # a stop comes before Trainer's own save of that step
    python(job, "-c", SAME_AS_TRAINERS_OWN, case, step)


PAGED = """
import copy, bitsandbytes, torch
from ft_worker.state.stateful import parts_of

class Paged(bitsandbytes.optim.PagedAdamW8bit):
    def get_state_buffer(self, *arguments, **options):
        (buffer := super().get_state_buffer(*arguments, **options)).is_marked = True
        return buffer

def stepped(optimizer):
    (weights,) = optimizer.param_groups[0]["params"]
    weights.grad = weights.detach().sin()
    optimizer.step()
    return weights.detach().clone()

first = Paged([torch.nn.Parameter(torch.randn(5000))])
second = Paged([torch.nn.Parameter(stepped(first))])
parts_of({"it": second})["it"].load_state_dict(copy.deepcopy(first.state_dict()))
assert all(each["state1"].is_marked and each["state2"].is_marked for each in second.state.values())
assert torch.equal(stepped(first), stepped(second))
"""


def test_a_paged_optimizer_loads_its_state_into_memory_that_it_has_allocated(job):
    python(job, "-c", PAGED)
