"""Which job's run folder a launch gets. Each launch is a process, since it holds its folder by a lock."""

import errno
import multiprocessing
import os
import zlib
from pathlib import Path

import pytest

from ft_supervisor.config import kubernetes, run_folder
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from ft_worker.checkpoint import disk as disk_errors
from support.disks import Disk

POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "0"}
NODES = "--nnodes", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint"


@pytest.fixture(params=["", "logs"], ids=["ft_logs", "--log-dir"])
def launch(request, tmp_path, monkeypatch):
    """Return the run id that resumes the launch, and its notice. It trains, and then ends as `end` says."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("pass")
    context, processes = multiprocessing.get_context("fork"), []

    def run(pipe, flags, argument, end, variables):
        arguments = [*["--log-dir", request.param] * bool(request.param), *flags, "train.py", argument]
        spec, notice = run_folder.claim(job_spec(arguments, variables), variables)
        Path(spec.run_folder, "lightning").mkdir(exist_ok=True)
        if end == "finished":
            run_folder.mark_as_finished(spec.run_folder)
        pipe.send((run_folder.run_id_to_resume(spec), notice, spec.run_folder))
        if end == "live":
            pipe.recv()
        os._exit(0)

    def start(*flags, argument="a", end="stopped", **variables):
        ours, theirs = context.Pipe()
        (process := context.Process(target=run, args=(theirs, flags, argument, end, variables))).start()
        processes.append((process, ours))
        theirs.close()
        run_id, start.notice, start.folder = ours.recv()
        if end != "live":
            process.join()
        return run_id

    start.first = Path(run_folder.of(request.param, "7"))
    yield start
    for process, _ in processes:
        process.kill()
        process.join()


def test_a_reused_id_resumes_only_an_unfinished_job_of_the_same_command_and_script(launch):
    assert [launch("--rdzv-id", "7"), launch("--rdzv-id", "7")] == ["7", "7"]
    assert launch("--rdzv-id", "7", argument="b", end="finished") == "7.job2"
    assert launch.notice.endswith("add --ft-run-id 7.")
    assert launch("--rdzv-id", "7", argument="b") == "7.job3"
    Path("train.py").write_text("edited = True")
    assert launch("--rdzv-id", "7") == "7.job4"
    for run_id in "7", "7.job3", "7.job4":
        assert launch("--rdzv-id", "7", "--ft-run-id", run_id) == run_id


def test_launches_at_the_same_time_have_a_folder_each_and_the_nodes_of_one_job_share_theirs(launch):
    assert [launch("--rdzv-id", "7", end="live") for _ in range(2)] == ["7", "7.job2"]
    found = [launch("--rdzv-id", "8", *NODES, f"127.0.0.1:{port}", end="live") for port in (1, 2, 1, 2)]
    assert found == ["8", "8.job2", "8", "8.job2"]


def test_after_a_requeue_each_launch_of_the_batch_script_has_the_folder_that_it_had(launch):
    launch("--rdzv-id", "7", end="finished", SLURM_JOB_ID="1")
    for count in "01":
        slurm = {"SLURM_JOB_ID": "2", "SLURM_RESTART_COUNT": count}
        found = [launch("--rdzv-id", "7", end="finished", **slurm) for _ in range(2)]
        found.append(launch("--rdzv-id", "7", argument=f"at {count} o'clock", **slurm))
        assert found == ["7.job2", "7.job3", "7.job4"]


def test_a_sweep_over_a_variable_finds_its_folders_in_any_order(launch):
    rates = {"1": launch("--rdzv-id", "7", RATE="1"), "2": launch("--ft-run-id", "7.job2", RATE="2")}
    assert {rate: launch("--rdzv-id", "7", RATE=rate) for rate in "21"} == rates


def test_a_replaced_pod_goes_on_with_a_new_image_and_a_new_job_of_the_same_name_does_not(launch):
    assert run_folder.asks_to_resume("", POD) and not run_folder.asks_to_resume("", {"JOB_COMPLETION_INDEX": "0"})
    launch("--rdzv-id", "7", **POD)
    Path("train.py").write_text("edited = True")
    assert launch("--rdzv-id", "7", argument="b", **POD) == "7.job2"
    assert launch("--rdzv-id", "7", end="finished", **POD) == "7"
    assert launch("--rdzv-id", "7", **POD) == "7.job3"
    uid = "0b0e5c1e-7d0a-4a39-9f43-2c6a1f0c8e11"
    assert [launch("--rdzv-id", uid, argument=each, end="finished", **POD) for each in "ab"] == [uid] * 2


@pytest.fixture
def etc(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "_ETC", tmp_path)
    (tmp_path / "resolv.conf").write_text("search ml.svc.cluster.local svc.cluster.local\n")
    return tmp_path


def pod(job, index, **variables):
    return POD | {"HOSTNAME": f"{job}-{index}", "JOB_COMPLETION_INDEX": str(index), **variables}


def trainers_pod(job, index, nodes=2):
    variables = {"PET_NNODES": str(nodes), "PET_NODE_RANK": str(index), "PET_MASTER_ADDR": f"{job}-node-0-0.{job}"}
    return pod(f"{job}-node-0", index, **variables)


def test_with_no_id_the_pods_of_a_job_and_their_replacements_have_a_folder_that_no_other_job_gets(launch, etc):
    first = "ml.a-node-0-0"
    assert [launch(**trainers_pod("a", index)) for index in (0, 1)] == [first] * 2
    assert launch(**trainers_pod("b", 1)) == "ml.b-node-0-0"
    assert [launch(**trainers_pod("a", index), end="live") for index in (1, 0)] == [first] * 2
    assert [launch(*NODES, "c-0.c", **pod("c", index)) for index in (0, 1)] == ["ml.c-0"] * 2
    assert [launch(**pod("sweep", index)) for index in (0, 1, 0)] == ["ml.sweep-0", "ml.sweep-1", "ml.sweep-0"]
    (etc / "resolv.conf").write_text("search other.svc.cluster.local\n")
    assert launch(**trainers_pod("a", 0)) == "other.a-node-0-0"


def test_a_job_that_is_made_again_under_its_name_goes_on_only_with_the_same_unfinished_training(launch, etc):
    assert launch(**pod("a", 0)) == "ml.a-0"
    assert not job_spec(["train.py"], pod("a", 0)).asks_to_resume  # so the ranks compare even the first weights
    assert launch(argument="b", end="finished", **pod("a", 0)) == "ml.a-0.job2"
    assert launch(argument="b", **pod("a", 0)) == "ml.a-0.job3"
    Path("train.py").write_text("edited = True")
    assert launch(**pod("a", 0)) == "ml.a-0.job4"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_pod_on_the_hosts_network_does_not_take_the_machines_name_for_its_jobs(launch, etc, nodes):
    (etc / "hosts").write_text("# Kubernetes-managed hosts file (host network).\n")
    assert launch(**trainers_pod("a", 0, nodes) | {"HOSTNAME": "gpu-0"}) == "ml.a-node-0-0.a"
    assert job_spec(["train.py"], pod("gpu", 0)).is_run_id_new


def test_an_older_releases_folder_for_a_command_of_a_slurm_job_is_found(launch):
    old = launch.first / f"command-{zlib.crc32(ascii(['train.py', 'b']).encode()):08x}"
    (old / "lightning").mkdir(parents=True)
    assert (launch("--ft-run-id", "7", argument="b"), launch.folder) == ("7", str(old))
    assert (launch(argument="b", SLURM_JOB_ID="7"), launch.folder) == ("7", str(old))
    assert (launch(SLURM_JOB_ID="7"), launch.folder) == ("7", str(launch.first))


@pytest.mark.parametrize("launch", ["logs"], indirect=True)
def test_a_disk_that_fails_does_not_send_a_launch_to_another_folder(launch, tmp_path, monkeypatch):
    with Disk(tmp_path / "logs") as disk:
        assert [launch("--rdzv-id", "7", end="finished"), launch("--rdzv-id", "7")] == ["7", "7.job2"]
        for operation in ("readdir", "read"):
            disk.fail(errno.EIO, operation, pattern="*/7.job2*", times=2)
        assert launch("--rdzv-id", "7") == "7.job2" and disk.failures == 4
        disk.fail(errno.EIO, "readdir")
        monkeypatch.setattr(disk_errors, "PATIENCE", 0.05)
        with pytest.raises(BadInput, match="the disk keeps failing"):
            run_folder.claim(job_spec(["--log-dir", "logs", "--rdzv-id", "7", "train.py"], {}), {})
