"""A warm rank cannot be told from a cold one, and where it could, the library is not preloaded."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from support.harness import TORCHRUN
from support.warm_jobs import SAYS_PID, TWICE, run_twice, warmth

pytestmark = pytest.mark.real_template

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


@pytest.mark.parametrize("program", [["code/looks.py"], ["-m", "code_package.looks"]])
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
        # Hang detection has a line to the launcher, and is sent a slot on it.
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


def test_the_users_code_is_never_preloaded(job):
    job.install("lib", SAYS_PID)
    job.write("mine.py", f"import lib\n{SAYS_PID}")
    found = run_twice(job, "from mine import lib, imported_in", "imported_in == os.getpid()")
    assert found == [["0", "True", "True"], ["1", "True", "True"]]


def test_a_library_that_is_imported_late_is_preloaded_for_the_restart(job):
    job.install("lib", SAYS_PID)
    assert run_twice(job, "lib = __import__('importlib').import_module('lib')") == [["0", "False"], ["1", "True"]]


def test_a_constant_variable_at_the_scripts_top_holds_in_the_template(job):
    imports = "os.environ['OMP_NUM_THREADS'] = '2'\nimport lib, torch"
    job.install("lib", SAYS_PID)
    job.env["OMP_NUM_THREADS"] = "1"
    threads = str(min(2, len(os.sched_getaffinity(0))))
    assert run_twice(job, imports, "torch.get_num_threads()") == [["0", "True", threads], ["1", "True", threads]]
    assert warmth(job) == [True, True]


def test_a_variable_that_cannot_be_foreseen_is_learned_from_the_first_attempt(job):
    job.install("lib", f"{SAYS_PID}mode = os.environ.get('MODE')")
    found = run_twice(job, "os.environ['MODE'] = 'fast'.upper()\nimport lib", "lib.mode", "--max-restarts", 1)
    assert found == [["0", "False", "FAST"], ["1", "True", "FAST"]]
    assert warmth(job) == [True, True]


def test_a_variable_that_the_script_sets_for_each_rank_is_always_right(job):
    job.install("lib", f"{SAYS_PID}mode = os.environ.get('MODE')")
    found = run_twice(job, "os.environ['MODE'] = os.environ['RANK']\nimport lib", "lib.mode", ranks=2)
    assert found == [[attempt, "False", rank] for attempt in "01" for rank in "01"]


def test_a_variable_that_a_library_sets_appears_at_its_import(job):
    job.install("lib", f"{SAYS_PID}os.environ['SET_BY_LIB'] = 'yes'")
    found = run_twice(job, "before = os.getenv('SET_BY_LIB')\nimport lib", "before, os.getenv('SET_BY_LIB')")
    assert found[1] == ["1", "True", "(None,", "'yes')"]


def test_the_scripts_own_copy_of_a_library_wins(job):
    job.install("lib", f"{SAYS_PID}origin = 'installed'")
    job.write("vendor/lib.py", f"{SAYS_PID}origin = 'vendored'")
    found = run_twice(job, "sys.path.insert(0, 'vendor')\nimport lib", "lib.origin")
    assert found == [["0", "False", "vendored"], ["1", "False", "vendored"]]


def test_a_script_beside_a_file_with_a_standard_modules_name_starts_cold(job):
    job.write("code/runpy.py", "")
    job.write("code/json.py", "origin = 'mine'")
    assert job.start(job.write("code/train.py", "import json; print(json.origin)"), ranks=1).finish().stdout == "mine\n"
    assert warmth(job) == [False]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("rank = os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("import mine", "imports mine"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[900], daemon=True).start()",
            "starts a thread",
        ),
        ("log = open('log', 'a')", "leaves a file or socket open"),
        ("import numpy; numpy.random.seed(0)", "seeds a global random generator"),
        ("import random; random.seed(0); random.random()", "seeds a global random generator"),
        ("import tempfile; folder = tempfile.TemporaryDirectory()", "makes a temporary file or folder"),
        ("import logging; logging.basicConfig()", "configures logging"),
        ("assert 'RANK' in dict(os.environ)", "raises AssertionError"),
        ("'RANK' in dict(os.environ) or os.abort()", "ends the process"),
    ],
)
def test_a_library_that_would_spoil_a_fork_is_left_to_the_ranks(job, code, reason):
    job.install("lib", f"{SAYS_PID}import harmless\n{code}")
    job.install("harmless", SAYS_PID)
    job.write("mine.py", "")
    found = run_twice(job, shown="lib.harmless.imported_in != os.getpid()")
    assert found == [["0", "False", "False"], ["1", "False", "True"]]
    assert job.stderr.count(f"will import lib themselves: importing it {reason}") == 1


def test_a_library_that_runs_a_parallel_operation_does_not_hang_the_ranks(job):
    work = "torch.ones(1_000_000).exp().sum().item() > 0"
    job.install("lib", f"{SAYS_PID}import torch\ntorch.set_num_threads(2)\n{work}")
    job.env["OMP_NUM_THREADS"] = "2"
    assert run_twice(job, "import lib, torch", work, ranks=2) == [[attempt, "False", "True"] for attempt in "0011"]
    assert warmth(job)[0] is False
    assert "leaves native threads running" in job.stderr


def build_stand_in(job, name, soname, source):
    if not shutil.which("gcc"):
        pytest.skip("building a stand-in for a native library needs gcc")
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", name, job.write(f"{name}.c", source)]
    subprocess.run(command, cwd=job.folder, check=True)


def test_a_library_whose_only_thread_is_jemallocs_is_preloaded(job):
    source = """
        #define _GNU_SOURCE
        #include <pthread.h>
        #include <unistd.h>
        void *rest(void *none) { for (;;) pause(); }
        void start(void) { pthread_t t; pthread_create(&t, 0, rest, 0); pthread_setname_np(t, "jemalloc_bg_thd"); }
    """
    build_stand_in(job, "allocator.so", "allocator.so", source)
    job.install("lib", f"{SAYS_PID}import ctypes\nctypes.CDLL('./allocator.so').start()")
    script = "import os, lib\nprint(lib.imported_in != os.getpid())"
    assert job.start(job.write("train.py", script), ranks=1).finish().stdout == "True\n"


def test_a_template_in_which_the_cuda_driver_is_initialised_is_never_forked(job):
    source = "int state = 3; int cuInit(int f) { return state = 0; } int cuDeviceGetCount(int *n) { return state; }"
    build_stand_in(job, "driver.so", "libcuda.so.1", source)
    job.install("loads_only", f"{SAYS_PID}import ctypes\ndriver = ctypes.CDLL('./driver.so')")
    job.install("lib", f"{SAYS_PID}import loads_only\nloads_only.driver.cuInit(0)")
    found = run_twice(job, "import loads_only, lib", "loads_only.imported_in != os.getpid()")
    assert found == [["0", "False", "False"], ["1", "False", "True"]]
    assert "ranks start cold" in job.stderr
    assert "initialises the CUDA driver" in job.stderr


def test_a_library_that_counts_the_gpus_is_preloaded_although_nvml_leaves_a_socket_open(job):
    source = """
        #include <sys/socket.h>
        int nvmlInit(void) { return socket(AF_UNIX, SOCK_STREAM, 0) < 0; }
        int nvmlDeviceGetCount_v2(int *count) { *count = 8; return 0; }
    """
    build_stand_in(job, "libnvidia-ml.so.1", "libnvidia-ml.so.1", source)
    job.env["LD_LIBRARY_PATH"] = str(job.folder)
    job.install("lib", f"{SAYS_PID}import torch\ncount = torch.cuda._device_count_nvml()")
    script = "import os, lib, torch\nprint(lib.imported_in != os.getpid(), lib.count, torch.cuda._device_count_nvml())"
    assert job.start(job.write("counts.py", script), ranks=1).finish().stdout == "True 8 8\n"


@pytest.mark.long
def test_torch_compile_does_not_see_the_import_watch(job):
    script = """
        import os, torch
        os.environ["KEEPS_THE_COMPILER_OUT_OF_THE_TEMPLATE"] = "1"
        if False:
            import lib
        weights = torch.ones(2)
        @torch.compile(backend="eager")
        def step(x):
            x = x + weights
            try:
                torch._dynamo.graph_break()
                import json, colorsys
            finally:
                return x * 2
        step(weights)
        print(sorted(torch._dynamo.utils.counters["frames"].items()))
    """
    job.write("compiles.py", script)
    outputs = [job.start("--ft-warm-start", warm, "compiles.py", ranks=1).finish().stdout for warm in ("on", "off")]
    assert outputs[0] == outputs[1]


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


def test_a_librarys_report_of_leaks_does_not_bury_a_warm_ranks_traceback(job):
    script = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.perror, ctypes.c_void_p(libc.strdup(b"leaked")), None)
        1 / 0
    """
    stderr = job.start("--max-restarts", 0, job.write("fails.py", script), ranks=1).finish(1).stderr
    assert ("Traceback" in stderr, "leaked" in stderr, warmth(job)) == (True, False, [True])


def test_a_library_that_only_draws_random_numbers_is_preloaded(job):
    job.install("lib", f"{SAYS_PID}import random, numpy.random\nrandom.randbytes(9000), numpy.random.rand(9000)")
    assert run_twice(job) == [["0", "True"], ["1", "True"]]


def test_the_temporary_folder_is_the_one_that_the_script_sets(job):
    job.install("lib", f"{SAYS_PID}import tempfile\ntempfile.gettempdir()")
    found = run_twice(job, "import lib, tempfile\nos.environ['TMPDIR'] = os.getcwd()", "tempfile.gettempdir()")
    assert found == [[attempt, "True", str(job.folder)] for attempt in "01"]
