"""What a process that is killed in a C++ build leaves behind."""

import os
import shlex
import signal
import subprocess
import types

import pytest
from torch.utils.file_baton import FileBaton

from ft_worker.compilation import builds


def test_an_output_appears_only_once_it_is_whole(tmp_path):
    (folder := tmp_path / "my kernel_CxxBuild").mkdir()
    target = tmp_path / "my kernel.so"

    def build(script):
        def run(command, cwd):
            subprocess.run(shlex.split(command), cwd=cwd, check=True)

        builds.build_atomically(run, shlex.join(["sh", "-c", script, "-o", str(target)]), str(folder))

    with pytest.raises(subprocess.CalledProcessError):
        build('echo half > "$1"; kill -9 $$')
    assert not target.exists()
    build('echo whole > "$1"')
    assert target.read_text() == "whole\n"


def test_an_extensions_lock_is_taken_over_only_from_a_dead_holder(tmp_path):
    module, path = types.SimpleNamespace(FileBaton=type("FileBaton", (FileBaton,), {})), tmp_path / "lock"
    builds._adapt_baton(module)
    reader, writer = os.pipe()
    if (holder := os.fork()) == 0:
        os.write(writer, b"%d" % module.FileBaton(path).try_acquire())
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        assert os.read(reader, 1) == b"1" and not module.FileBaton(path).try_acquire()
    finally:
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)
        os.close(reader), os.close(writer)
    heir = module.FileBaton(path)
    assert heir.try_acquire() and not module.FileBaton(path).try_acquire()
    heir.release()
    assert not path.exists()
    outsider = FileBaton(path)
    assert outsider.try_acquire() and not module.FileBaton(path).try_acquire()
    outsider.release()
