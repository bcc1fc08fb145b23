"""Whose files and GPU memory are taken for the job's. Here, the job is this process."""

import mmap
import os

import pytest

from ft_supervisor.selftest import leftovers
from ft_supervisor.selftest.leftovers import Leftovers

GB = 2**30
JOB = {os.getpid()}


@pytest.fixture(autouse=True)
def shm(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "SHARED_MEMORY", str(tmp_path))
    return tmp_path


def megabytes(watcher):
    return [each.gpu_megabytes for each in watcher.after_exit(0)]


def test_a_file_counts_for_the_attempt_that_held_and_left_it(shm):
    (shm / "older").write_bytes(b"1")
    watcher = Leftovers(uses_gpus=False)
    for name in ("leaked", "removed", "launchers", "a neighbour's"):
        (shm / name).write_bytes(b"123")
    with open(shm / "launchers"):
        with (
            open(shm / "older"),
            open(shm / "removed"),
            open(shm / "leaked", "r+b") as file,
            mmap.mmap(file.fileno(), 0),
        ):
            watcher.watch(JOB)
        (shm / "removed").unlink()
        watcher.note_restart(JOB)
    assert [each.files for each in watcher.after_exit(0)] == [{f"{shm}/leaked": 3}, {f"{shm}/launchers": 3}]
    watcher.remove_files()
    assert sorted(os.listdir(shm)) == ["a neighbour's", "older"]


def test_memory_counts_for_the_attempt_after_which_it_stays(nvml):
    watcher = Leftovers(uses_gpus=True)
    watcher.watch({11, 12})
    nvml[0].unowned += 9 * GB  # and it comes back
    watcher.note_restart({12})
    nvml[0].unowned -= 9 * GB
    watcher.note_restart({12})
    nvml[1].by_pid |= {11: GB, 12: 5 * GB}
    watcher.note_restart({12})
    del nvml[1].by_pid[12]
    nvml[7].unowned += 2 * GB
    assert megabytes(watcher) == [0, 0, 1024, 2048]


def test_other_processes_and_other_gpus_do_not_count(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    nvml[2].by_pid |= {1: GB, 2: 30 * GB}
    watcher = Leftovers(uses_gpus=True)
    watcher.watch(JOB)
    nvml[2].by_pid = {1: 20 * GB, 3: 40 * GB}
    nvml[0].unowned += 8 * GB
    assert megabytes(watcher) == [0]


def test_beside_a_process_that_nvml_hides_growth_is_unknown(nvml):
    nvml[0].unowned = 20 * GB
    watcher = Leftovers(uses_gpus=True)
    nvml[0].unowned += GB
    assert megabytes(watcher) == [None]


def test_with_no_readable_gpu_or_on_gloo_nothing_is_claimed(nvml):
    on_gloo = Leftovers(uses_gpus=False)
    nvml[0].unowned += GB
    assert megabytes(on_gloo) == [None]
    nvml.clear()
    assert megabytes(Leftovers(uses_gpus=True)) == [None]
