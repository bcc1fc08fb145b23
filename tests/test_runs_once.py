"""With no fault each line of a script runs once, whatever the warm start finds."""

import pytest

from ft_supervisor.warm.header import Header
from ft_supervisor.warm.libraries import Libraries
from support.warm_jobs import SAYS_PID, run_twice, warmth

COUNTS = "print('top', file=open('lines', 'a'))\n"


def lines(job):
    return (job.folder / "lines").read_text().count("\n")


def test_a_variable_that_nothing_in_the_source_shows_holds_for_a_library_and_no_line_runs_twice(job):
    job.install("lib", f"{SAYS_PID}mode = os.environ.get('MODE')")
    job.install("settings", "import os\ndef load(): os.environ['MODE'] = 'fast'")
    script = f"import os, settings\n{COUNTS}os.mkdir('out')\nsettings.load()\nimport lib\nprint(lib.mode)"
    assert job.start(job.write("train.py", script), ranks=1).finish().stdout == "fast\n"
    assert (lines(job), warmth(job)) == (1, [True])


@pytest.mark.parametrize(
    ("between", "is_leading"),
    [
        ("'text'\nSIZE: int = 2 * 3\ndef work(a=1): print(a)\nclass Thing:\n    size = 1", True),
        ("os.environ['A'] = 'b'\nos.environ.setdefault('C', 'd')", True),
        ("import quiet\nfrom quiet import name", True),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import busy", True),
        ("if __name__ == '__main__':\n    pass", False),
        ("import busy", False),
        ("import missing", False),
        ("set_up()", False),
        ("os.environ['A'] = SIZE", False),
        ("env = os.environ\nenv['A'] = 'b'", False),
        ("env |= {'A': 'b'}", False),
        ("if DEBUG:\n    import busy", False),
        ("@register\ndef work(): pass", False),
        ("def work(a=set_up()): pass", False),
        ("class Thing:\n    set_up()", False),
        ("try:\n    import csv\nexcept ImportError:\n    set_up()", False),
    ],
)
def test_an_import_is_leading_only_after_statements_that_can_do_nothing(tmp_path, monkeypatch, between, is_leading):
    (tmp_path / "quiet.py").write_text("name = 1\nif __name__ == '__main__':\n    main()")
    (tmp_path / "busy.py").write_text("def set_up(): pass\nset_up()")
    (tmp_path / "train.py").write_text(f"import os\n{between}\nimport json")
    monkeypatch.syspath_prepend(tmp_path)
    header = Header(Libraries([]), {})
    header.read_script(str(tmp_path / "train.py"), is_module=False)
    assert ("json" in [each.module for each in header.imports[: header.leading]]) == is_leading


def test_a_library_below_the_scripts_set_up_is_warm_from_the_first_restart_on(job):
    job.install("lib", SAYS_PID)
    imports = "import logging\nlogging.basicConfig()\nos.environ['MODE'] = str(1)\nimport lib"
    assert run_twice(job, imports) == [["0", "False"], ["1", "True"]]


def test_a_lazy_package_that_replaces_itself_stays_warm(job):
    job.install("lib/__init__", SAYS_PID)
    job.install("lib/part", "import sys, lib\nsys.modules['lib'] = new = type(lib)('lib')\nvars(new).update(vars(lib))")
    assert run_twice(job, "import lib\nimport lib.part") == [["0", "True"], ["1", "True"]]


def test_a_library_that_pip_has_put_on_pythonpath_is_preloaded_and_the_users_code_beside_it_is_not(job):
    job.write("site/lib/__init__.py", SAYS_PID)
    job.write("site/lib-1.0.dist-info/RECORD", "lib/__init__.py,sha256=a,1\n../../bin/lib,,\n")
    job.write("site/mine.py", SAYS_PID)
    job.env["PYTHONPATH"] = "site"
    found = run_twice(job, "import lib, mine", "mine.imported_in == os.getpid()")
    assert found == [["0", "True", "True"], ["1", "True", "True"]]


@pytest.mark.parametrize("death", ["os.abort()", "os._exit(3)", "raise RuntimeError('forked')"])
def test_a_warm_rank_that_dies_in_its_imports_is_tried_again_cold(job, death):
    job.install("lib", f"{SAYS_PID}def use():\n    if imported_in != os.getpid():\n        {death}")
    job.write("mine.py", "import lib\nlib.use()")
    assert job.start(job.write("train.py", "import mine\nprint('ran')"), ranks=1).finish().stdout == "ran\n"
    assert (warmth(job), job.events("fault")) == ([True, False], [])


@pytest.mark.parametrize(
    "ending",
    [
        "import missing\nimport lib",
        "from lib import missing\nimport json",
        "1 / 0\nimport lib",
        "import lib, os\nos.abort()",
    ],
)
def test_a_scripts_own_early_failure_is_not_tried_again(job, ending):
    job.install("lib", "")
    job.start(job.write("train.py", COUNTS + ending), ranks=1).finish(1)
    assert (lines(job), warmth(job)) == (1, [True])


def test_a_library_takes_on_the_default_dtype_in_a_restart_as_in_the_first_attempt(job):
    job.install("lib", f"{SAYS_PID}import torch\ntable = torch.ones(1)")
    found = run_twice(job, "import torch\ntorch.set_default_dtype(torch.float64)\nimport lib", "lib.table.dtype")
    assert found == [[attempt, "False", "torch.float64"] for attempt in "01"]
