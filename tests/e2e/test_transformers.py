"""Unchanged scripts with Hugging Face's Trainer and Accelerate under the launcher, with real faults."""

import http.server
import json
import re
import threading

import pytest

from support.charts import chart_in
from support.harness import DISK_ONLY, RESCUE_ONLY, ROOT


def test_a_trainer_that_is_killed_frozen_hung_and_stopped_ends_as_one_that_is_left_alone(job):
    faults = {"1 first update 2": "SIGKILL", "0 first evaluation 4": "SIGSTOP", "1 first step 5": "SIGTERM"}
    job.env |= {"FAULTS": json.dumps(faults | {"1 second step 5": "hang"}), "CUDA_VISIBLE_DEVICES": ""}
    command = "--rdzv-id", 1, "--ft-freeze-timeout", 1, ROOT / "tests" / "support" / "hf_trainings.py"
    job.start("--ft-snapshot-budget", 100, *command).finish(75)
    assert [(each["rank"], each["is_stopped"]) for each in job.events("fault")] == [(1, False), (0, True)]
    assert [(each["step"], each["origin"]) for each in job.events("resumed")] == [(1, "snapshot"), (4, "snapshot")]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    assert "preloaded" not in job.stderr
    assert "exact" not in job.stderr

    job.start(*RESCUE_ONLY, "--ft-rank-section-timeouts", "step:4", *command).finish()
    assert [(each["rank"], each["timeout"]["section"]) for each in job.events("fault")] == [(1, "step")]
    assert [(each["step"], each["origin"][:7]) for each in job.events("resumed")][1:] == [
        (6, "checkpo"),
        (4, "rescued"),
    ]
    assert "preloaded" not in job.stderr
    assert "exact" not in job.stderr
    first = outcomes_as_if_alone(job)

    job.env["OTHER_TEXT"] = "7"
    job.start(*command).finish()
    assert (outcomes_as_if_alone(job) != first, job.events("resumed")) == (True, [])


def outcomes_as_if_alone(job):
    found = [json.loads((job.folder / f"rank {rank}.json").read_text()) for rank in range(2)]
    assert [each["outcome"] for each in found] == [each["clean"] for each in found]
    return found


def test_an_accelerate_loop_restarts_warm_and_its_frozen_rank_is_blamed(job):
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    flags = "--ft-inject", "freeze:rank=1:step=20", "--ft-freeze-timeout", 1
    job.start("--max-restarts", 10, *flags, ROOT / "examples" / "accelerate_loop.py").finish()
    assert [(each["rank"], each["is_stopped"]) for each in job.events("fault")] == [(1, True)]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 2
    assert "preloaded" not in job.stderr
    assert "sum of the weights" in job.stdout


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves one model that has only a configuration, and notes who asks for it."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        is_config, commit = self.path.endswith("/config.json"), "a" * 40
        is_about_model = self.path.startswith("/api/models/")
        about = [] if "/tree/" in self.path else {"id": "me/it", "sha": commit}
        body = json.dumps({"model_type": "gpt2", "n_embd": 8} if is_config else about).encode()
        self.send_response(200 if is_config or is_about_model else 404)
        for name, value in {"X-Repo-Commit": commit, "ETag": '"1"', "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


FROM_THE_HUB = """
import os, shutil, signal, urllib.request
import torch
from transformers import AutoConfig, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import hub

def load(when):
    urllib.request.urlopen(f"{os.environ['HF_ENDPOINT']}/api/models/mark/{when}")
    assert not hasattr(hub, "hf_api") or hub.hf_api().list_repo_files("me/it") == []  # as a tokenizer does
    return AutoConfig.from_pretrained("me/it", n_layer=1, n_head=1, vocab_size=8)

class Faults(TrainerCallback):
    def on_step_begin(self, _args, state, *_, **__):
        if (attempt, state.global_step) in ((0, 1), (1, 2)):
            if attempt:
                shutil.rmtree(os.environ["HF_HUB_CACHE"])
            os.kill(os.getpid(), signal.SIGKILL)

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
arguments = TrainingArguments("out", max_steps=3, use_cpu=True, save_strategy="no", disable_tqdm=True)
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 32
Trainer(GPT2LMHeadModel(load(attempt)), arguments, train_dataset=data, callbacks=[Faults()]).train()
load("end")
"""


def test_a_restart_asks_the_hub_only_for_what_the_cache_has_lost_and_after_training(job):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.paths = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        job.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        job.env |= {"HF_HOME": str(job.folder / "home"), "HF_HUB_CACHE": str(job.folder / "cache")}
        job.start(job.write("from_the_hub.py", FROM_THE_HUB), ranks=1).finish()
        hub.shutdown()
    after_marks = re.findall(r"/mark/(\w+)(.*?)(?=/mark/|$)", " ".join(hub.paths))
    assert {when: "me/it" in asked for when, asked in after_marks} == {"0": True, "1": False, "2": True, "end": True}
    assert [each["step"] for each in job.events("resumed")] == [1, 2]


WITH_A_STREAM = """
import json, os, pathlib, sys
from support.hf_trainings import Masker, make_trainer, outcome, shuffled_stream, strike_once

def train(folder, call, strike=None):
    options = {"max_steps": 14, "gradient_accumulation_steps": 1, "dataloader_num_workers": int(sys.argv[1])}
    trainer = make_trainer(folder, strike, data=shuffled_stream(31), collator=Masker(), **options)
    return outcome(trainer, call(type(trainer).train)(trainer))

found = {"outcome": train("out", lambda call: call, lambda *at: strike_once("it", *at))}
found["clean"] = train("clean", lambda call: call.__wrapped__, lambda *_: None)
pathlib.Path(f"rank {os.environ['RANK']}.json").write_text(json.dumps(found))
"""


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_that_one_rank_reads_for_all_goes_on_from_its_state(job, workers):
    """Accelerate fills up the last batch of each epoch, which is the eighth, from the first."""
    faults = {"1 it update 2": "SIGKILL", "0 it update 6": "SIGKILL", "1 it update 13": "SIGKILL"}
    job.env |= {"FAULTS": json.dumps(faults), "PYTHONPATH": str(ROOT / "tests")}
    job.start("--ft-snapshot-budget", 100, job.write("train.py", WITH_A_STREAM), workers).finish()
    assert [each["step"] for each in job.events("resumed")] == [1, 5, 12]
    assert "exact" not in job.stderr
    outcomes_as_if_alone(job)


WITH_TENSORBOARD = """
import os, time
from transformers.integrations import integration_utils
from support.hf_trainings import EVALUATES, make_trainer, strike_once

integration_utils.default_logdir = lambda: f"runs/{time.time_ns()}"  # its own names differ only by the second
options = EVALUATES | {"report_to": "tensorboard", "logging_steps": 1, "num_train_epochs": 4}
trainer = make_trainer("out", lambda *at: strike_once("it", *at), **options)
trainer.train()
trainer = make_trainer("clean", **options)
type(trainer).train.__wrapped__(trainer)
"""


@pytest.mark.long
def test_tensorboard_has_one_run_with_each_point_once(job):
    """The faults come before the first step, between a step's log and its evaluation, and after steps that are lost."""
    faults = {"0 it update 1": "SIGKILL", "0 it evaluation 2": "SIGKILL", "0 it step 4": "SIGTERM"}
    job.env |= {"FAULTS": json.dumps(faults | {"0 it step 9": "SIGKILL"}), "PYTHONPATH": str(ROOT / "tests")}
    command = "--rdzv-id", 1, job.write("train.py", WITH_TENSORBOARD)
    job.start("--ft-snapshot-budget", 100, *command, ranks=1).finish(75)
    job.start(*DISK_ONLY, *command, ranks=1).finish()
    assert len({each["step"] for each in job.events("resumed")}) == 1
    (run,) = job.folder.glob("out/runs/*")
    assert chart_in(run) == chart_in(max(job.folder.glob("clean/runs/*")))
    assert [step for tag, step, _ in chart_in(run) if tag == "train/loss"] == [*range(1, 13)]
