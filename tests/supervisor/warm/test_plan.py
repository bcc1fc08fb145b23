"""What the template is told to preload, as decided from the script's source."""

import sys
import textwrap

import pytest

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.warm.plan import make_plan


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Return a function that writes a script, and returns the plan's imports by name."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))

    def make(script, *arguments, files=()):
        for name, text in {"train.py": script, **dict(files)}.items():
            write(name, text)
        spec = job_spec(list(arguments or ["train.py"]), {})
        return {each.name: each for each in make_plan(spec, site).imports}

    site = str(tmp_path / "site-packages")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(site)
    for library in ("lib", "lightning", "transformers", "datasets", "peft", "trl", "wandb"):
        write(f"site-packages/{library}/__init__.py", "")
    write("quiet.py", "name = 1\nif __name__ == '__main__':\n    main()")
    write("busy.py", "def set_up(): pass\nset_up()")
    return make


def is_plain(source):
    return not (source.needs_trial or source.why_not or source.unknown or source.seeded_at)


@pytest.mark.parametrize(
    ("between", "is_leading"),
    [
        ("'text'\nSIZE: int = 2 * 3\ndef work(a=1): print(a)\nclass Thing:\n    size = 1", True),
        ("os.environ['A'] = 'b'\nos.environ.setdefault('C', 'd')", True),
        ("import quiet\nfrom quiet import name", True),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import busy", True),
        ("import logging, dataclasses\nlog = logging.getLogger()\n@dataclasses.dataclass\nclass Thing: pass", True),
        ("try:\n    import csv\nexcept ImportError:\n    csv = None", True),
        ("import sys\nsys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))", True),
        ("import sys\nfrom os.path import dirname\nsys.path.insert(0, dirname(__file__) + '/..')", True),
        ("import busy", False),
        ("import missing", False),
        ("set_up()", False),
        ("os.environ['A'] = SIZE", False),
        ("if DEBUG:\n    os.environ['A'] = 'b'", False),
        ("env |= {'A': 'b'}", False),
        ("if DEBUG:\n    import busy", False),
        ("for _ in SIZES: pass", False),
        ("@register\ndef work(): pass", False),
        ("def work(a=set_up()): pass", False),
        ("class Thing:\n    set_up()", False),
        ("quiet.name = 2", False),
        ("try:\n    import csv\nexcept ImportError:\n    set_up()", False),
    ],
)
def test_any_library_is_tried_but_only_after_statements_that_can_do_nothing(plan, between, is_leading):
    imports = plan(f"import os\n{between}\nimport lib")
    assert ("lib" in imports and imports["lib"].needs_trial) == is_leading


@pytest.mark.parametrize("library", ["torch", "lightning", "transformers", "datasets", "peft"])
@pytest.mark.parametrize(
    "spelling",
    [
        "print('hello')\nimport {0}.part as other",
        "try:\n    from {0} import part\nexcept ImportError:\n    pass",
        "def main():\n    if wanted():\n        from {0}.part import *\nif __name__ == '__main__':\n    main()",
        "class Model:\n    def fit(self):\n        import {0}.part\nModel().fit()",
        "import fire\ndef main():\n    helper()\ndef helper():\n    import {0}.part\nfire.Fire(main)",
        "import importlib\nimportlib.import_module('{0}.part')",
        "print('hello')\nfrom mine.models import net",
    ],
)
def test_a_known_library_is_preloaded_however_its_import_is_spelled(plan, library, spelling):
    files = {"mine/models/net.py": "from . import layers", "mine/models/layers.py": f"import {library}.part"}
    imports = plan(spelling.format(library), files=files)
    assert is_plain(imports[library]) and is_plain(imports[f"{library}.part"])
    assert not any(name.startswith("mine") for name in imports)


@pytest.mark.parametrize("module", ["lib.train", "lib"])
def test_the_package_of_dash_m_is_read_as_the_users_code_even_if_it_is_installed(plan, module):
    files = {f"site-packages/lib/{name}.py": "print()\nfrom .data import load" for name in ("train", "__main__")}
    assert list(plan("", "-m", module, files=files | {"site-packages/lib/data.py": "import wandb"})) == ["wandb"]


def test_what_the_script_never_imports_is_not_preloaded(plan):
    script = """
        import datasets, typing
        if typing.TYPE_CHECKING:
            import torch
        def unused():
            import peft
    """
    assert list(plan(script, files={"datasets.py": "if __name__ == '__main__':\n    import lightning"})) == ["typing"]


def test_lazy_attributes_and_what_a_first_step_needs_are_preloaded(plan):
    imports = plan("import transformers as hf\ndef main():\n    hf.Trainer()\nmain()")
    assert {"transformers.Trainer", "torch._dynamo", "ft_worker.Run"} <= imports.keys()


def test_an_import_has_the_variables_that_the_leading_part_has_set_by_then(plan, tmp_path):
    script = """
        import os
        from pathlib import Path
        ROOT = Path(__file__).resolve().parent
        os.environ["OMP_NUM_THREADS"] = str(2)
        import torch
        os.environ.update({"HF_HOME": f"{ROOT / 'cache'}"})
        os.environ.update(A="b")
        os.environ.setdefault("C", "d")
        import peft
    """
    imports = plan(script)
    assert imports["torch"].variables == {"OMP_NUM_THREADS": "2"}
    assert imports["peft"].variables == {"OMP_NUM_THREADS": "2", "HF_HOME": str(tmp_path / "cache"), "A": "b"}
    assert imports["peft"].defaults == {"C": "d"}
    assert all(map(is_plain, imports.values()))


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['A'] = 'b'",
        "os.environ['A'] += 'b'",
        "del environ['A']",
        "env = os.environ; env['A'] = 'b'",
        "os.environ.update(A=value)",
        "os.environ.setdefault('A', 'b')",
        "os.environ.pop('A', None)",
        "os.putenv('A', 'b')",
        "import mine; mine.set_up()",
    ],
)
def test_a_known_library_is_tried_if_a_variable_may_have_changed_before_it(plan, change):
    script = f"import os, torch\ndef main():\n    import datasets\n    {change}\n    import peft\nmain()"
    imports = plan(script, files={"mine.py": "from os import environ as e\ndef set_up():\n    e['A'] = 'b'"})
    assert is_plain(imports["torch"]) and is_plain(imports["datasets"])
    for name in ("peft", "torch._dynamo"):
        assert (imports[name].needs_trial, list(imports[name].unknown), imports[name].variables) == (True, ["A"], {})


@pytest.mark.parametrize(
    "change",
    [
        "os.environ |= more",
        "os.environ.update(more)",
        "os.environ.update({**more})",
        "os.environ[key] = 'b'",
        "load_dotenv(sys.argv[1])",
        "for key, value in more.items(): os.environ[key] = value",
        "for key in ('A', other): os.environ[key] = 'b'",
        "folders = []; folders.append(one); sys.path[:0] = folders",
        "sys.path.insert(0, sys.argv[1])",
        "sys.path[:0] = folders",
        "sys.path = folders",
        "sys.path.append(sys.argv[1]); import unseen",
    ],
)
def test_a_library_is_left_out_after_a_change_that_the_source_does_not_show(plan, change):
    imports = plan(f"import os, sys, torch\n{change}\nimport peft")
    assert is_plain(imports["torch"]) and is_plain(imports["torch._dynamo"])
    assert imports["peft"].why_not.startswith("train.py:2 may change")


def test_after_such_a_change_torchs_further_modules_are_tried_for_its_variables_that_the_job_mentions(plan):
    script = "import lightning, os\nos.environ.update(more | {'TORCH_A': '1'})"
    files = {"conf/env/debug.yaml": "TORCHDYNAMO_B: 1\nOTHER: 1", "run.json": '{"PYTORCH_C": 1}'}
    imports = plan(script, "train.py", "--config=run.json", "env.TORCH_D=1", files=files)
    assert imports["torch._dynamo"].unknown.keys() == {"TORCH_A", "TORCHDYNAMO_B", "PYTORCH_C", "TORCH_D"}
    assert not any(imports[name].why_not for name in ("torch._dynamo", "ft_worker.Run"))
    imports = plan("import ft_worker, os\nos.environ.update(more)\nimport lightning")
    assert all(imports[name].why_not for name in ("lightning", "torch", "ft_worker.Run"))


@pytest.mark.parametrize(
    ("arguments", "names"),
    [("", "AB"), ("override=True", "AB"), ("find_dotenv()", "AB"), ("dotenv_path='keys.env'", "C")],
)
def test_load_dotenv_changes_the_variables_that_its_file_names(plan, arguments, names):
    files = {".env": "# D=1\nA=1\r\nexport B = 'x'", "keys.env": "C=1", "src/train.py": ""}
    files["src/train.py"] = f"import dotenv\ndotenv.load_dotenv({arguments})\nimport peft"
    peft = plan("", "src/train.py", files=files)["peft"]
    assert (peft.why_not, peft.needs_trial, peft.unknown.keys()) == ("", True, set(names))


def test_a_loop_over_constants_sets_variables_as_its_lines_would(plan):
    torch = plan("import os\nfor key in ('A', 'B'):\n    os.environ[key] = '1'\nimport torch")["torch"]
    assert is_plain(torch) and torch.variables == {"A": "1", "B": "1"}


def test_a_computed_import_may_be_of_torch_or_of_a_target_in_the_configuration(plan):
    files = {"configs/model/a.yaml": "_target_: mine.Net\nopt: {class_path: 'peft.Part'}", "mine.py": "import datasets"}
    assert {"torch", "peft", "datasets"} <= plan("hydra.utils.instantiate(config)", files=files).keys()
    assert not plan("print()", files=files)


def test_of_a_big_repository_only_the_imports_and_the_modules_that_may_change_something_are_read(plan):
    files = {
        "big.py": "#" * 1_000_001,
        "models.py": "from datasets import (\n    part,\n)\nimport settings\ndef f(): import wandb\nf()",
        "settings.py": "import os\nos.environ['A'] = 'b'",
    }
    imports = plan("import big, models, peft", files=files)
    assert is_plain(imports["datasets.part"]) and "wandb" not in imports
    assert list(imports["peft"].unknown) == ["A"]


def test_a_change_counts_unless_the_import_is_sure_to_have_run_on_every_way_to_it(plan):
    script = """
        import os
        def set_up():
            os.environ["A"] = "b"
        def one():
            import peft
            set_up()
        def other():
            set_up()
            import peft
    """
    assert is_plain(plan(f"{script}\n        one()")["peft"])
    assert plan(f"{script}\n        one() if fast else other()")["peft"].unknown == {"A": "train.py:4"}


def test_variables_that_torch_reads_only_on_use_cost_it_no_trial(plan):
    imports = plan("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = os.environ['HF_HOME'] = f()\nimport torch, peft")
    assert is_plain(imports["torch"]) and is_plain(imports["torch._dynamo"])
    assert imports["peft"].unknown.keys() == {"CUDA_VISIBLE_DEVICES", "HF_HOME"}


@pytest.mark.parametrize(
    "addition",
    [
        ".append(str(pathlib.Path(__file__).parent / 'src'))",
        ".insert(1, sys.path[0] + '/src')",
        ".extend(['src'])",
        " += ['src']",
        "[:0] = ['src']",
        " = ['src'] + sys.path",
    ],
)
def test_the_users_modules_are_found_in_a_folder_that_the_script_adds(plan, addition):
    script = f"import sys, pathlib\nsys.path{addition}\nimport mine, peft"
    imports = plan(script, files={"src/mine.py": "import os\nos.environ['A'] = 'b'"})
    assert imports["peft"].variables == {"A": "b"}


def test_what_the_user_names_is_preloaded_whatever_comes_before_it(plan):
    imports = plan("load_dotenv(file)\nfrom peft import part", "--ft-preload", "peft,lib.part,quiet", "train.py")
    assert all(is_plain(imports[name]) for name in ("peft", "peft.part", "lib", "lib.part"))
    assert "not an installed library" in imports["quiet"].why_not


def test_wandb_is_a_known_library_only_with_its_adapter(plan):
    assert "wandb" in plan("print()\nimport wandb")
    assert "wandb" not in plan("print()\nimport wandb", "--ft-adapters", "none", "train.py")


def test_reading_imports_nothing_and_survives_source_that_does_not_compile(plan):
    assert list(plan("import mine, lib", files={"mine.py": "def ("})) == []
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("line", "flags", "is_preloaded"),
    [
        ("torch.compile(net)", (), True),
        ("re.compile('a')", (), False),
        ("torch.compile(net)", ("--ft-compile-once=off",), False),
        ("torch._inductor.config.file_lock_timeout = 1; torch.compile(net)", (), False),
    ],
)
def test_inductor_is_preloaded_for_a_script_that_compiles(plan, line, flags, is_preloaded):
    assert ("torch._inductor.compile_fx" in plan(f"import re, torch\n{line}", *flags, "train.py")) == is_preloaded


@pytest.mark.parametrize("use", ["from trl import SFTTrainer", "import trl\ntrl.SFTTrainer()"])
def test_trls_trainer_is_preloaded_with_the_adapter(plan, use):
    imports = plan(f"print()\n{use}")
    assert all(is_plain(imports[name]) for name in ("trl.SFTTrainer", "torch._dynamo", "ft_worker.Run"))
