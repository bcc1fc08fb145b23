"""Which version of a file a rank is given."""

import sys
import time

import pytest

from ft_supervisor.config.job_spec import Program
from ft_supervisor.node.kept_source import KeptSource, SourceChanged
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_worker.protocol import files


class Launch:
    def __init__(self, folder):
        self.folder = folder
        self.write("train.py", "")
        loop = None  # a lone node sets no timer
        program = Program("script", str(folder / "train.py"), [], sys.executable)
        self.source = KeptSource(program, "", RendezvousHandler("node", 1, "default", loop), loop)
        self.source.begin_attempt(is_restart=False, is_first_node=True)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def restart(self):
        self.source.begin_attempt(is_restart=True, is_first_node=True)

    def run(self, name, is_just_written=False, is_code=True):
        text, now = (self.folder / name).read_bytes(), time.time()
        changed_at = now if is_just_written else self.source._launched_at + 1e-6
        found = {"path": str(self.folder / name), "digest": files.digest(text), "changed_at": changed_at}
        older = self.source.text_to_run(found | {"is_code": is_code, "is_own": False})
        return (text if older is None else older).decode()


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "module.py").write_text("at launch")
    return Launch(tmp_path)


def test_the_first_attempt_reads_the_disk_and_a_restart_runs_what_it_first_ran(launch):
    assert launch.run("module.py") == "at launch"
    launch.write("module.py", "edited")
    assert launch.run("module.py", is_just_written=True) == "edited"
    launch.restart()
    assert launch.run("module.py") == "at launch"


def test_an_edit_during_a_restart_is_not_taken_either(launch):
    launch.restart()
    launch.write("module.py", "edited")
    assert launch.run("module.py", is_just_written=True) == "at launch"


@pytest.mark.parametrize("name", ["module.py", "new.py"])
def test_a_file_that_the_job_generates_is_not_taken_back(launch, name):
    launch.write(name, "first")
    assert launch.run(name, is_just_written=True) == "first"
    launch.restart()
    assert launch.run(name) == "first"
    launch.write(name, "second")
    assert launch.run(name, is_just_written=True) == "second"
    launch.restart()
    assert launch.run(name) == "second"


def test_a_file_that_a_restart_is_the_first_to_generate_is_there_for_the_next(launch):
    launch.restart()
    launch.write("new.py", "generated")
    assert launch.run("new.py", is_just_written=True) == "generated"
    launch.restart()
    assert launch.run("new.py") == "generated"


def test_a_new_file_may_be_read_by_a_restart_but_not_imported(launch):
    launch.write("new.py", "new")
    launch.restart()
    assert launch.run("new.py", is_code=False) == "new"
    with pytest.raises(SourceChanged, match=r"new\.py has changed"):
        launch.run("new.py")


def test_a_restart_may_load_the_copy_that_the_script_has_made_in_its_output_folder(launch):
    (launch.folder / "out").mkdir()
    for name in ("out/module.py", "beside.py"):
        launch.write(name, "at launch")
    launch.restart()
    assert launch.run("out/module.py") == "at launch"
    with pytest.raises(SourceChanged, match=r"beside\.py has changed"):
        launch.run("beside.py")


def test_a_link_to_the_script_that_leads_to_another_release_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").touch()
    (link := tmp_path / "current").symlink_to("one")
    launch = Launch(link)
    link.unlink()
    link.symlink_to("two")
    with pytest.raises(SourceChanged, match="a link now leads to another file"):
        launch.restart()
