"""What the template learns from running ranks, and what it must not."""

import importlib.util
import sys

import pytest

from ft_supervisor.warm.header import Header
from ft_supervisor.warm.libraries import Libraries
from support.warm_jobs import SAYS_PID, TWICE, run_twice, warmth

pytestmark = pytest.mark.real_template


@pytest.mark.parametrize(
    "call", ["importlib.import_module('lib')", "importlib.__import__('lib')", "holder.import_module('lib')"]
)
def test_an_import_through_importlib_is_checked_and_makes_the_librarys_writes(job, call):
    job.install("holder", "from importlib import import_module")
    job.install("lib", f"{SAYS_PID}os.environ['COPY'] = os.environ['MODE']")
    imports = (
        f"import holder, importlib\nos.environ['MODE'] = os.environ['TORCHELASTIC_RESTART_COUNT'][:1]\nlib = {call}"
    )
    assert run_twice(job, imports, "os.environ['COPY']") == [["0", "False", "0"], ["1", "False", "1"]]
    same = imports.replace("[:1]", "[:0] + 'same'")
    assert run_twice(job, same, "os.environ['COPY']") == [["0", "False", "same"], ["1", "True", "same"]]


LATE = "lib = __import__('lib')"


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_learned_library_that_reads_what_the_ranks_set_differently_is_left_out(job, is_slow):
    job.install("lib", f"{SAYS_PID}mode = os.environ['MODE']")
    wait = "while os.environ['RANK'] == '1' and not os.path.exists('go'): time.sleep(0.01)\n" * is_slow
    imports = f"os.environ['MODE'] = os.environ['RANK']\n{wait}{LATE}"
    job.start("--max-restarts", 10, job.write("twice.py", TWICE.format(imports=imports, shown="lib.mode")))
    if is_slow:
        job.wait_for(lambda: job.stdout and job.events("standbys_ready"))
    assert "reads MODE" in job.go_on().wait_for_event("not_preloaded")["reason"]
    job.wait_for(lambda: job.stdout.count("\n") == 2)
    job.signal_rank(0)
    assert sorted(job.finish().stdout.splitlines()) == [f"{attempt} False {rank}" for attempt in "01" for rank in "01"]
    assert warmth(job) == [True, True]


def test_a_library_that_is_only_looked_for_is_not_learned(job):
    job.install("lib", SAYS_PID)
    job.install("unused", "")
    imports = "import importlib.util, lib\nimportlib.util.find_spec('unused')"
    assert run_twice(job, imports, "'unused' in sys.modules")[1] == ["1", "True", "False"]


def test_an_import_is_not_learned_after_set_up_that_the_library_could_take_on(job):
    set_ups = {
        "dtype": ("torch.set_default_dtype(torch.float64)", "torch.set_default_dtype(torch.float32)"),
        "device": ("torch.set_default_device('meta')", "torch.set_default_device(None)"),
        "stdout": ("sys.stdout = io.StringIO()", "sys.stdout = sys.__stdout__"),
        "stderr": ("sys.stderr = io.StringIO()", "sys.stderr = sys.__stderr__"),
        "folder": ("os.chdir('logs')", "os.chdir('..')"),
        "handler": ("logging.basicConfig()", "logging.root.handlers.clear()"),
        "nothing": ("", ""),
        "config": ("logging.config.dictConfig(dict(version=1))", ""),
    }
    imports = "import io, lib, logging.config, torch\nos.environ.pop('NO_SUCH_VARIABLE', None)\n"
    job.install("lib", SAYS_PID)
    for name, (do, undo) in set_ups.items():
        job.install(f"after_{name}", SAYS_PID)
        imports += f"{do}\n__import__('after_{name}')\n{undo}\n"
    shown = f"[name for name in {list(set_ups)} if sys.modules['after_' + name].imported_in != os.getpid()]"
    assert run_twice(job, imports, shown)[1] == ["1", "True", "['nothing']"]


def test_unfit_learned_modules_cost_no_standbys_and_one_line_for_their_package(job):
    job.install("lib", SAYS_PID)
    job.install("package/__init__", "with open('templates', 'a') as file: file.write('.')")
    job.install("package/crashes", "import os\n'RANK' in dict(os.environ) or os.abort()")
    job.install("package/seeds", "import random\nrandom.seed(0)")
    job.install("package/temporary", "import tempfile\nname = tempfile.mkdtemp()")
    job.install("needs_it", f"{SAYS_PID}try:\n    import package.seeds\nexcept BaseException:\n    pass")
    late = "".join(f"__import__('package.{name}')\n" for name in ("crashes", "seeds", "temporary"))
    imports = f"import package\n{late}os.rmdir(package.temporary.name)\nother = __import__('needs_it')\n{LATE}"
    found = run_twice(job, imports, "other.imported_in != os.getpid()")
    assert found == [["0", "False", "False"], ["1", "True", "False"]]
    assert [event["module"] for event in job.events("not_preloaded")] == ["package.crashes", "needs_it"]
    assert ((job.folder / "templates").read_text(), job.leftover_files()) == (".", [])


def test_a_restart_does_not_wait_for_a_learned_import(job):
    hangs = "import time\nif 'RANK' not in dict(os.environ):\n    open('loading', 'w').close()\n    time.sleep(900)"
    job.install("lib", SAYS_PID + hangs)
    job.start("--max-restarts", 10, job.write("twice.py", TWICE.format(imports=LATE, shown="''")), ranks=1)
    job.wait_for((job.folder / "loading").exists)
    job.signal_rank(0)
    assert warmth(job.finish()) == [True, True]


def test_a_restarted_rank_never_goes_on_with_a_library_that_was_preloaded_under_other_variables(job):
    job.install("lib", f"{SAYS_PID}mode = os.environ.get('MODE')")
    imports = f"""
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    os.environ["MODE"] = "new"
    time.monotonic = lambda now=time.monotonic: now() + 1000
{LATE}"""
    found = run_twice(job, imports, "lib.mode", "--max-restarts", 1)
    assert (found[0], found[1][::2], len(found)) == (["0", "False", "None"], ["1", "new"], 2)
    assert "the script changes MODE before it imports it" in job.stderr


def test_only_traced_reads_count_for_a_further_module_of_a_package(job):
    job.install("package/__init__", "")
    job.install("package/lib", f"{SAYS_PID}names = list(os.environ)")
    imports = "import package\nos.environ['PACKAGE_RANK'] = os.environ['RANK']\nfrom package import lib"
    assert run_twice(job, imports) == [["0", "False"], ["1", "True"]]


def test_torchs_lazy_modules_are_learned_with_the_variables_that_the_script_sets(job):
    imports = """import torch, lib
def main():
    for key in ("TORCH_HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[key] = os.getcwd()
    __import__("logging").basicConfig()
    was_loaded = "torch._dynamo" in sys.modules
    torch.optim.SGD([torch.ones(1)])
    return was_loaded
was_loaded = main()"""
    job.install("lib", SAYS_PID)
    job.start("--max-restarts", 10, job.write("twice.py", TWICE.format(imports=imports, shown="was_loaded")), ranks=1)
    job.wait_for(lambda: job.stdout)
    early = len(job.events("standbys_ready"))
    job.wait_for(lambda: job.events("standbys_ready")[early:])
    job.signal_rank(0)
    assert job.finish().stdout.split() == ["0", "True", "False", "1", "True", "True"]
    assert (warmth(job), job.events("not_preloaded")) == ([True, True], [])


@pytest.mark.parametrize(
    ("code", "is_settled"),
    [
        ("os.environ['A'] = 'b'\nos.environ.setdefault('C', 'd')\nimport json\nos.environ.get('E'), {}.pop(1)", True),
        ("os.environ['A'] = 'b'", False),
        ("import mine", False),
        *(
            (f"def main():\n    {write}", False)
            for write in (
                "os.environ['A'] = 'b'",
                "del environ['A']",
                "os.environ |= more",
                "os.environ.update(more)",
                "os.environ.setdefault('A', 'b')",
                "os.environ.pop('A')",
                "os.putenv('A', 'b')",
                "load_dotenv()",
            )
        ),
    ],
)
def test_the_header_scan_sees_writes_to_the_environment_that_it_cannot_foresee(tmp_path, monkeypatch, code, is_settled):
    (tmp_path / "mine.py").write_text("def set_up():\n    os.environ['A'] = 'b'")
    (tmp_path / "train.py").write_text(f"import os\n{code}")
    monkeypatch.syspath_prepend(tmp_path)
    header = Header(Libraries([]), {})
    header.read_script(str(tmp_path / "train.py"), is_module=False)
    assert header.is_environment_settled == is_settled


@pytest.mark.parametrize(("origin", "is_users"), [("<made_up>.py", False), ("/project/made_up.py", True)])
def test_a_module_that_a_library_makes_from_a_string_is_not_the_users_code(monkeypatch, origin, is_user_file):
    spec = importlib.util.spec_from_file_location("made_up", "/a.py")
    spec.origin = origin
    monkeypatch.setitem(sys.modules, "made_up", importlib.util.module_from_spec(spec))
    assert bool(Libraries([]).user_code_among(["made_up"])) == is_user_file
