"""A restart compiles nothing that the job has compiled already."""

import json
import shutil
import signal

import pytest

from support.harness import JOBS

COMPILED = JOBS / "compiled.py"
EVERY_STEP = "--ft-snapshot-budget", 100
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
# It cuts a kernel's library short, and kills the rank, as if the linker had been at work.
KILLING_COMPILER = """\
    #!/bin/sh
    g++ "$@" || exit
    for word; do [ "$before" = -o ] && output=$word; before=$word; done
    case $output in *.main.so) mkdir {once} 2>/dev/null && truncate -s 100 "$output" && kill -9 $PPID $$;; esac
    exit 0
"""


def graphs(job, attempt):
    return [(each["is_training"], each["size"]) for each in job.notes("graph", rank=0, attempt=attempt)]


def start(job, *flags, **settings):
    job.env["TORCHINDUCTOR_CACHE_DIR"] = str(job.folder / "cache")
    return job.start(*EVERY_STEP, *flags, COMPILED, json.dumps(settings))


def assert_nothing_was_compiled(job):
    done = job.notes("done")
    assert [(each["attempt"], each["misses"], each["hits"], each["own_artifacts"]) for each in done] == [
        (1, 0, 2, 2)
    ] * 2


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        pytest.param([4, 5, 6, 7, 8, 9], [(True, None), (False, None)], id="sizes that vary"),
        pytest.param([4] * 6, [(True, 4), (False, None)], id="only the validation differs", marks=pytest.mark.long),
    ],
)
def test_a_restart_compiles_for_the_same_dynamic_sizes(job, sizes, expected):
    job.start(*EVERY_STEP, COMPILED, json.dumps({"backend": "noting", "sizes": sizes, "kill": 5})).finish()
    assert graphs(job, 0)[0] == (True, 4) and graphs(job, 0)[-2:] == expected
    assert graphs(job, 1) == expected
    assert not job.events("warning")


@pytest.mark.long
def test_a_spare_gets_the_dynamic_sizes_from_its_peer(nodes):
    settings = {"backend": "noting", "sizes": [4, 5, 6, 7, 8, 9], "pause": 5}
    nodes.will_run("--nnodes=2", *EVERY_STEP, COMPILED, json.dumps(settings))
    first, second, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause(2)
    second.signal_everything(signal.SIGKILL)
    assert [each["size"] for each in spare.finish().notes("graph", rank=1, attempt=1)] == [None, None]


@needs_compiler
@pytest.mark.long
@pytest.mark.parametrize(("parallel", "sizes"), [("ddp", [4, 5, 6, 7, 8, 9]), ("fsdp2", [4] * 6)])
def test_a_restart_finds_all_in_the_caches_and_ends_exact(make_job, parallel, sizes):
    job, clean = make_job("job"), make_job("clean")
    assert_nothing_was_compiled(start(job, parallel=parallel, sizes=sizes, kill=5).finish())
    clean.env["TORCHINDUCTOR_CACHE_DIR"] = job.env["TORCHINDUCTOR_CACHE_DIR"]
    clean.start("--ft-compile-once=off", COMPILED, json.dumps({"parallel": parallel, "sizes": sizes})).finish()
    assert job.outcome == clean.outcome
    assert not job.events("warning") and not job.events("not_preloaded")


@needs_compiler
@pytest.mark.long
def test_a_rank_that_is_killed_in_a_build_leaves_no_broken_library(job):
    compiler = job.folder / job.write("g++", KILLING_COMPILER.format(once=job.folder / "killed"))
    compiler.chmod(0o755)
    job.env["CXX"] = str(compiler)
    start(job, "--max-restarts=1").finish()
    assert [each["cause"] for each in job.events("fault")] == ["signal"]


@needs_compiler
@pytest.mark.long
def test_a_spare_with_an_empty_cache_compiles_no_graph(nodes):
    nodes.will_run("--nnodes=2", *EVERY_STEP, COMPILED, json.dumps({"pause": 5}))
    first, second, spare = (nodes.new(name) for name in ("first", "second", "spare"))
    for node, cache in ((first, first), (second, first), (spare, spare)):
        node.env["TORCHINDUCTOR_CACHE_DIR"] = str(cache.folder / "cache")
        nodes.start(node)
    first.wait_for_pause(2)
    second.signal_everything(signal.SIGKILL)
    spare.finish()
    assert_nothing_was_compiled(first.finish())


@pytest.mark.long
def test_a_script_that_disables_torchs_caches_gets_nothing_from_an_earlier_attempt(job):
    job.env["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    settings = {"backend": "noting", "sizes": [4, 5, 6, 7, 8, 9], "kill": 5}
    job.start(*EVERY_STEP, COMPILED, json.dumps(settings)).finish()
    assert graphs(job, 1)[0] in [(True, size) for size in settings["sizes"]]
