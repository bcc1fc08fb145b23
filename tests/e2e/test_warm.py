"""A warm rank cannot be told from a cold one, and where it could, the library is not preloaded."""

import importlib.util
import json
import os
import random
import re
import shutil
import signal
import subprocess
import textwrap

import pytest

from support.harness import TORCHRUN
from support.warm_jobs import SAYS_PID, TWICE, run_twice, warmth

pytestmark = pytest.mark.real_template

COUNTS = "print('top', file=open('lines', 'a'))\n"

INTROSPECTS = """
    import atexit, contextlib, gc, json, logging, os, random, signal, sys, threading, time, warnings
    import numpy, torch, sibling, deprecated
    out = open(f"{sys.argv[1]}{os.environ['RANK']}.json", "w")
    main = sys.modules["__main__"]
    def opened(fd):
        with contextlib.suppress(FileNotFoundError):
            return os.path.basename(os.readlink(f"/proc/self/fd/{fd}")).partition(":[")[0].replace(sys.argv[1], "")
    json.dump({
        "name": [__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, main.__file__],
        "globals": sorted(vars(main)),
        "argv": [sys.argv[0], sys.argv[2:], sys.orig_argv[1:3]],
        "path": sys.path,
        "flags": [list(sys.flags), sys.stdout.write_through, gc.isenabled(), sys.getrecursionlimit()],
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "descriptors": sorted(filter(None, map(opened, os.listdir("/proc/self/fd")))),
        "process": [os.getsid(0) == os.getpid(), os.getcwd(), os.umask(0), threading.active_count()],
        "torch": [torch.get_num_threads(), len(logging.root.handlers)],
        "environment": sorted(key for key in os.environ if not key.startswith("FT_SUPERVISOR_")),
    }, out)
    print(torch.rand(1).item(), numpy.random.rand(), random.random(), file=open(f"random{os.getpid()}", "w"))
    atexit.register(os.write, 1, b"atexit\\n")
    threading.Thread(target=lambda: (time.sleep(0.2), os.write(1, b"thread\\n"))).start()
"""


@pytest.mark.parametrize(
    "program", [["code/looks.py"], pytest.param(["-m", "code_package.looks"], marks=pytest.mark.long)]
)
def test_a_warm_rank_sees_what_torchruns_does(job, program):
    for folder in ("code", "code_package"):
        job.write(f"{folder}/looks.py", INTROSPECTS)
    for path in ("code/sibling.py", "sibling.py", "site-packages/deprecated.py"):
        job.write(path, "")
    job.start("--standalone", "--local-addr", "127.0.0.1", *program, "theirs", "a b", launcher=TORCHRUN).finish()
    job.start(*program, "ours", "a b").finish()
    assert warmth(job) == [True]
    for rank in (0, 1):
        ours, theirs = (json.loads((job.folder / f"{who}{rank}.json").read_text()) for who in ("ours", "theirs"))
        # torchrun's own import of torch leaves this one to its ranks.
        theirs["environment"] = [key for key in theirs["environment"] if key != "TORCHINDUCTOR_CACHE_DIR"]
        ours["environment"] = [key for key in ours["environment"] if key != "TORCHINDUCTOR_CACHE_DIR"]
        # Hang detection has a connection to the launcher, and is sent a slot on it.
        ours["descriptors"].remove("socket")
        ours["descriptors"] = [each for each in ours["descriptors"] if not each.startswith("memfd:ft-slot")]
        assert ours == theirs
    assert sorted(job.stdout.split()) == ["atexit", "atexit", "thread", "thread"]
    draws = [word for path in job.folder.glob("random*") for word in path.read_text().split()]
    assert len(set(draws)) == len(draws) == 12


@pytest.mark.parametrize(
    "ending",
    [
        "def fail():\n    1 / 0\nfail()",
        "import lib, missing",
        "raise KeyboardInterrupt",
        "exit('a text')",
        "def (",
        "import warns",
    ],
)
def test_a_warm_rank_fails_and_warns_as_a_cold_one_does(job, ending):
    job.install("lib", "")
    job.write(
        "warns.py", "import warnings\nwarnings.warn('old', DeprecationWarning, stacklevel=2)\nraise SystemExit(3)"
    )
    found = []
    for warm in ("on", "off"):
        script = job.write("ends.py", f"{ending}\nimport lib")
        job.start("--max-restarts", 0, "--ft-warm-start", warm, script, ranks=1).finish(1)
        found.append(
            (
                [
                    line
                    for line in job.stderr.splitlines()
                    if not re.match(r"ft: |.*hostname of the client socket", line)
                ],
                job.events("fault")[0]["status"],
            )
        )
    assert found[0] == found[1]
    assert found[0][0]


def run_once(job, script, *flags, ranks=1):
    """Return the words that the script prints. Each of its lines must run once in each rank."""
    job.start(
        *flags, job.write("train.py", f"import os, sys\n{textwrap.dedent(script)}\n{COUNTS}"), ranks=ranks
    ).finish()
    assert ((job.folder / "lines").read_text(), warmth(job)) == ("top\n" * ranks, [True])
    return job.stdout.split()


def left_out(job):
    return {each["module"]: each["reason"] for each in job.events("not_preloaded")}


def test_a_library_on_pythonpath_is_preloaded_in_every_attempt_and_the_users_code_beside_it_never(job):
    job.write("site/lib/__init__.py", SAYS_PID)
    job.write("site/lib-1.0.dist-info/RECORD", "lib/__init__.py,sha256=a,1\n../../bin/lib,,\n")
    job.write("site/mine.py", f"import lib\n{SAYS_PID}")
    job.env["PYTHONPATH"] = "site"
    found = run_twice(job, "from mine import lib, imported_in", "imported_in == os.getpid()")
    assert found == [["0", "True", "True"], ["1", "True", "True"]]


def test_torch_and_its_first_step_are_preloaded_below_other_statements_with_the_scripts_constant_variables(job):
    job.env["OMP_NUM_THREADS"] = "1"
    job.install("lib", f"{SAYS_PID}import torch\ntable = torch.ones(1)")
    script = """
        os.environ["OMP_NUM_THREADS"] = "2"
        print("torch._dynamo" in sys.modules)
        def main():
            import torch
            torch.set_default_dtype(torch.float64)
            import lib
            print(torch.get_num_threads(), lib.table.dtype)
        main()
    """
    assert run_once(job, script) == ["True", str(min(2, len(os.sched_getaffinity(0)))), "torch.float64"]
    assert left_out(job) == {}


def test_the_real_libraries_are_preloaded_however_their_imports_are_spelled(job):
    names = [each for each in ("datasets", "peft") if importlib.util.find_spec(each)]
    job.env["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    script = f"""
        before = set(sys.modules)
        import transformers
        from transformers.trainer_utils import get_last_checkpoint
        def main():
            try:
                import {", ".join(["lightning", "pytorch_lightning", *names])}
            except ImportError:
                sys.exit(1)
            return transformers.Trainer
        main()
        print("imported:", *sys.modules.keys() - before)
    """
    assert (run_once(job, script)[-1], left_out(job)) == ("imported:", {})


def test_a_known_library_is_left_out_only_if_it_reads_a_variable_that_the_script_computes_first(job):
    job.install("datasets", f"{SAYS_PID}home = os.environ.get('HF_HOME')")
    job.install("accelerate", f"{SAYS_PID}import datasets")
    job.install("peft", f"{SAYS_PID}mode = os.getenv('OTHER')")
    script = """
        os.environ["HF_HOME"] = "home" + os.environ["RANK"]
        import datasets, accelerate, peft
        is_own = [each.imported_in == os.getpid() for each in (accelerate, peft)]
        os.write(1, f"{datasets.home},{is_own[0]},{is_own[1]} ".encode())
    """
    assert sorted(run_once(job, script, ranks=2)) == ["home0,True,False", "home1,True,False"]
    assert left_out(job) == {
        "datasets": "importing it reads HF_HOME, which train.py:3 may change first",
        "accelerate": "importing it imports datasets, which cannot be preloaded either",
    }


def test_native_code_is_left_out_after_a_computed_number_of_threads(job):
    script = "os.environ['OPENBLAS_NUM_THREADS'] = str(len(sys.argv))\nprint('numpy' in sys.modules)\nimport numpy"
    assert run_once(job, script) == ["False"]
    assert "native code that may read OPENBLAS_NUM_THREADS" in left_out(job)["numpy"]


def test_torchs_first_step_is_preloaded_although_the_script_sets_variables_after_it_has_imported_torch(job):
    script = """
        import torch
        def set_up(settings):
            os.environ["OMP_NUM_THREADS"] = str(len(sys.argv))
            for key, value in settings.items():
                os.environ[key] = value
        set_up({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
        print("torch._dynamo" in sys.modules)
    """
    assert (run_once(job, script), left_out(job)) == (["True"], {})


def test_a_library_below_the_set_up_is_preloaded_only_if_the_user_names_it(job):
    job.install("settings", "import os\ndef load_dotenv(file): os.environ['MODE'] = 'fast'")
    for name in ("lib", "named", "peft"):
        job.install(name, f"{SAYS_PID}found = f\"{{os.getenv('MODE')}},{{'RANK' in os.environ}}\"")
    script = "import settings\nos.mkdir('out')\nsettings.load_dotenv(sys.argv)\nimport lib, named, peft\n"
    found = run_once(job, script + "print(lib.found, named.found, peft.found)", "--ft-preload", "named")
    assert found == ["fast,True", "None,False", "fast,True"]
    assert job.stderr.count("will import peft themselves: train.py:4 may change the environment") == 1


def test_variables_end_as_the_order_of_the_scripts_and_the_libraries_changes_has_it(job):
    job.install("first", f"{SAYS_PID}os.environ['A'] = 'first'")
    job.install("second", f"{SAYS_PID}os.environ['B'] = 'second'\nimport third")
    job.install("third", f"{SAYS_PID}c = os.getenv('C')")
    script = """
        import first
        os.environ.setdefault("A", "script")
        os.environ["B"] = "script"
        import second
        os.environ["C"] = "too late"
        import third
        print(first.imported_in != os.getpid(), os.environ["A"], os.environ["B"], third.c)
    """
    assert run_once(job, script) == ["True", "first", "second", "None"]
    assert list(left_out(job)) == ["second", "third"]


def test_the_scripts_own_copy_of_a_library_wins(job):
    for name in ("lib", "inner"):
        job.install(name, "origin = 'installed'")
        job.write(f"vendor/{name}.py", "origin = 'vendored'")
    job.install("outer", "from inner import origin")
    script = "sys.path.insert(0, 'vendor')\nimport lib, outer\nprint(lib.origin, outer.origin)"
    assert run_once(job, script) == ["vendored", "vendored"]


def test_a_library_that_draws_random_numbers_is_preloaded_unless_the_script_may_seed_first(job):
    for name in ("lib", "peft"):
        job.install(name, f"{SAYS_PID}import random\nrandom.randbytes(9000)")
    script = "import random, lib\nrandom.seed(0)\nimport peft\nprint(lib.imported_in != os.getpid(), random.random())"
    (expected := random.Random(0)).randbytes(9000)
    assert run_once(job, script) == ["True", str(expected.random())]


def test_a_lazy_package_that_replaces_itself_and_an_optional_import_that_fails_stay_warm(job):
    job.install("lib/__init__", SAYS_PID)
    job.install("lib/part", "import sys, lib\nsys.modules['lib'] = new = type(lib)('lib')\nvars(new).update(vars(lib))")
    job.install("lib/extra", "import missing")
    script = "import lib\nimport lib.part\ntry:\n    import lib.extra\nexcept ImportError:\n    pass\n"
    assert (run_once(job, script + "print(lib.imported_in != os.getpid())"), left_out(job)) == (["True"], {})


def test_a_script_that_fails_in_its_imports_is_not_run_again(job):
    job.install("lib", "")
    job.start(job.write("train.py", f"{COUNTS}import lib, os\nos.abort()\nimport json"), ranks=1).finish(1)
    assert ((job.folder / "lines").read_text(), warmth(job)) == ("top\n", [True])


UNSAFE = {
    "reads LOCAL_RANK": "rank = os.environ.get('LOCAL_RANK')",
    "imports mine": "import mine",
    "starts a thread": "import threading, time; threading.Thread(target=time.sleep, args=[900], daemon=True).start()",
    "leaves a file or socket open": "log = open('log', 'a')",
    "seeds a global random generator": "import numpy; numpy.random.seed(0)",
    "seeds a global random generator,": "import random; random.seed(0); random.random()",
    "makes a temporary file or folder": "import tempfile; folder = tempfile.TemporaryDirectory()",
    "configures logging": "import logging; logging.basicConfig()",
    "changes the working directory": "os.chdir('logs') if 'RANK' not in list(os.environ) else None",
    "raises AssertionError": "assert 'RANK' in list(os.environ)",
    "ends the process": "'RANK' in list(os.environ) or os.abort()",
}


def test_a_library_that_would_spoil_a_fork_is_left_to_the_ranks_at_no_cost_to_the_template(job):
    names = [f"lib{number}" for number in range(len(UNSAFE))]
    for name, code in zip(names, UNSAFE.values(), strict=True):
        job.install(name, SAYS_PID + code)
    job.install("harmless", f"{SAYS_PID}with open('imports', 'a') as file: file.write('.')")
    job.write("mine.py", "")
    libraries = ", ".join(["harmless", *names])
    found = run_once(job, f"import {libraries}\nprint(*(each.imported_in != os.getpid() for each in ({libraries})))")
    assert found == ["True"] + ["False"] * len(names)
    for name, reason in zip(names, UNSAFE, strict=True):
        assert job.stderr.count(f"will import {name} themselves: importing it {reason}") == 1
    assert ((job.folder / "imports").read_text(), job.leftover_files()) == ("..", [])  # its trial, and one template


@pytest.mark.parametrize("reason", ["starts a thread", "ends the process"])
def test_a_template_that_a_known_library_spoils_is_replaced(job, reason):
    job.install("peft", SAYS_PID + UNSAFE[reason])
    job.install("lib", SAYS_PID)
    found = run_twice(job, "import lib, peft", "peft.imported_in != os.getpid()")
    assert found == [["0", "True", "False"], ["1", "True", "False"]]
    assert job.stderr.count(f"will import peft themselves: importing it {reason}") == 1


@pytest.mark.long
def test_a_library_that_runs_a_parallel_operation_does_not_hang_the_ranks(job):
    work = "torch.ones(1_000_000).exp().sum().item() > 0"
    job.install("lib", f"{SAYS_PID}import torch\ntorch.set_num_threads(2)\n{work}")
    job.env["OMP_NUM_THREADS"] = "2"
    assert run_once(job, f"import torch, lib\nprint(lib.imported_in != os.getpid(), {work})") == ["False", "True"]
    assert "leaves native threads running" in left_out(job)["lib"]


def test_a_script_beside_a_file_with_a_standard_modules_name_starts_cold(job):
    job.write("code/runpy.py", "")
    job.write("code/json.py", "origin = 'mine'")
    assert job.start(job.write("code/train.py", "import json; print(json.origin)"), ranks=1).finish().stdout == "mine\n"
    assert warmth(job) == [False]


def build_stand_in(job, name, soname, source):
    if not shutil.which("gcc"):
        pytest.skip("building a stand-in for a native library needs gcc")
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", name, job.write(f"{name}.c", source)]
    subprocess.run(command, cwd=job.folder, check=True)


def test_a_library_with_a_native_thread_is_left_out_unless_that_is_jemallocs(job):
    source = """
        #define _GNU_SOURCE
        #include <pthread.h>
        #include <unistd.h>
        void *rest(void *none) { for (;;) pause(); }
        void start(char *name) { pthread_t t; pthread_create(&t, 0, rest, 0); pthread_setname_np(t, name); }
    """
    build_stand_in(job, "threads.so", "threads.so", source)
    for name, thread in (("allocator", b"jemalloc_bg_thd"), ("pool", b"worker")):
        job.install(name, f"{SAYS_PID}import ctypes\nctypes.CDLL('./threads.so').start({thread})")
    script = "import allocator, pool\nprint(allocator.imported_in != os.getpid(), pool.imported_in != os.getpid())"
    assert run_once(job, script) == ["True", "False"]
    assert "leaves native threads running" in left_out(job)["pool"]


def test_no_rank_is_forked_from_a_process_in_which_the_cuda_driver_is_initialised(job):
    source = "int state = 3; int cuInit(int f) { return state = 0; } int cuDeviceGetCount(int *n) { return state; }"
    build_stand_in(job, "driver.so", "libcuda.so.1", source)
    job.install("loads_only", f"{SAYS_PID}import ctypes\ndriver = ctypes.CDLL('./driver.so')")
    for name in ("lib", "peft"):  # one has a trial, and one is a known library
        job.install(
            name, "import loads_only\nstate = loads_only.driver.cuDeviceGetCount(None)\nloads_only.driver.cuInit(0)"
        )
    script = "import loads_only, lib, peft\nprint(loads_only.imported_in != os.getpid(), lib.state)"
    assert run_once(job, script) == ["True", "3"]
    assert job.stderr.count("initialises the CUDA driver") == 2


def test_a_library_that_counts_the_gpus_is_preloaded_although_nvml_leaves_a_socket_open(job):
    source = """
        #include <sys/socket.h>
        int nvmlInit(void) { return socket(AF_UNIX, SOCK_STREAM, 0) < 0; }
        int nvmlDeviceGetCount_v2(int *count) { *count = 8; return 0; }
    """
    build_stand_in(job, "libnvidia-ml.so.1", "libnvidia-ml.so.1", source)
    job.env["LD_LIBRARY_PATH"] = str(job.folder)
    job.install("lib", f"{SAYS_PID}import torch\ncount = torch.cuda._device_count_nvml()")
    script = "import os, torch, lib\nprint(lib.imported_in != os.getpid(), lib.count, torch.cuda._device_count_nvml())"
    assert job.start(job.write("counts.py", script), ranks=1).finish().stdout == "True 8 8\n"


def test_a_stop_signal_to_the_template_alone_changes_nothing(job):
    job.install("lib", SAYS_PID)
    job.start("--max-restarts", 10, job.write("twice.py", TWICE.format(imports="import lib", shown="''")), ranks=1)
    os.kill(job.wait_for_event("standbys_ready")["template"], signal.SIGTERM)
    job.signal_rank(0)
    assert warmth(job.finish()) == [True, True]


@pytest.mark.parametrize(
    ("ending", "exit_code", "output"),
    [
        ("lib.kept = closer", 0, "finalised\n"),
        ("exit()", 0, "finalised\n"),
        ("1 / 0", 1, "finalised\n"),
        ("lib.kept = closer; exit(1)", 1, ""),
    ],
)
def test_a_warm_rank_flushes_its_files_and_finalises_its_objects_at_exit(job, ending, exit_code, output):
    job.install("lib", "def keep(): pass")
    script = f"""
        import lib
        file = open("unflushed", "w")
        file.write("data")
        class Closer:
            def __del__(self):
                print("finalised")
        closer = Closer()
        {ending}
    """
    assert output in job.start("--max-restarts", 0, job.write("exits.py", script), ranks=1).finish(exit_code).stdout
    assert ((job.folder / "unflushed").read_text(), warmth(job)) == ("data", [True])


def test_the_temporary_folder_is_the_one_that_the_script_sets(job):
    job.install("lib", f"{SAYS_PID}import tempfile\ntempfile.gettempdir()")
    found = run_twice(job, "import lib, tempfile\nos.environ['TMPDIR'] = os.getcwd()", "tempfile.gettempdir()")
    assert found == [[attempt, "True", str(job.folder)] for attempt in "01"]
