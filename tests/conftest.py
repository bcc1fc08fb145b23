import compileall
import functools
import gc
import importlib.util
import json
import os
import signal
import sys
import types

import hypothesis
import pytest

from ft_supervisor.drill import launch
from ft_worker.protocol import client
from support.harness import ROOT, TOY, Job
from support.nodes import Nodes
from support.runner import NO_DNS

_JOB_FIXTURES = {"make_job", "clean_outcome", "ft_job"}  # `job` and `nodes` use the first

os.environ.update(NO_DNS)
# A shell's background jobs ignore it, and every launcher would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=["too_slow"])
hypothesis.settings.register_profile("long", max_examples=10_000, deadline=None, suppress_health_check=["too_slow"])
hypothesis.settings.load_profile(os.environ.get("FT_TEST_HYPOTHESIS", "seeded"))


@pytest.fixture(scope="session")
def bytecode():
    """Where PYTHONDONTWRITEBYTECODE is set, each launcher, template and rank would compile our source again."""
    for root in ("supervisor", "worker"):
        compileall.compile_dir(ROOT / root, quiet=1)


@pytest.fixture
def make_job(tmp_path, request, bytecode):
    jobs = []

    def make(name):
        jobs.append(Job(tmp_path / name))
        jobs[-1].has_real_template = any(map(request.node.get_closest_marker, ("real_template", "gpu")))
        return jobs[-1]

    yield make
    for each in jobs:
        each.clean_up()


@pytest.fixture
def job(make_job):
    return make_job("job")


@pytest.fixture
def nodes(make_job, tmp_path):
    return Nodes(make_job, tmp_path)


@pytest.fixture
def forked_launches(job, monkeypatch):
    """Have `ftctl` and `ft_job` in this process take their launchers from the fork server, which saves 7 s on each."""

    def popen(command, env, **_):
        added = {key: value for key, value in env.items() - os.environ.items() if not key.startswith("PYTHON")}
        job.env = plain | added
        process = job.execute(*command).process
        process.wait = lambda _timeout=None, wait=process.wait: wait()
        return process

    plain = job.env
    monkeypatch.setattr(launch, "subprocess", types.SimpleNamespace(Popen=popen, DEVNULL=None))
    monkeypatch.chdir(job.folder)


@pytest.fixture(scope="session")
def clean_outcome(tmp_path_factory, bytecode):
    """Return the outcome of the toy job with these settings, with no fault, no launcher and one thread a rank."""

    @functools.cache
    def run(settings, ranks):
        clean = Job(tmp_path_factory.mktemp("clean"))
        try:
            return clean.run_unsupervised(TOY, settings, ranks=ranks).outcome
        finally:
            clean.clean_up()

    return lambda ranks=2, **settings: run(json.dumps({"at": {}, **settings}, sort_keys=True), ranks)


def pytest_itemcollected(item):
    if _JOB_FIXTURES.intersection(item.fixturenames):
        item.add_marker("job")


def pytest_runtest_setup(item):
    client._noticed.clear()  # a process gives each notice once, and another test may have had this one's
    # Entering a Run looks through the collector's objects, and torch alone has a million. Frozen ones are skipped, so
    # this collection too sees only what the last test has left.
    gc.collect()
    gc.freeze()
    if (
        item.get_closest_marker("nvrx")
        and sys.version_info >= (3, 13)
        and not importlib.util.find_spec("nvidia_resiliency_ext")
    ):
        pytest.skip("nvidia-resiliency-ext has no wheel for Python 3.13, and that for 3.14 needs glibc 2.39")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("this machine has no CUDA device")
