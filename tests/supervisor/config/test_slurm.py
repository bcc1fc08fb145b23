"""What the launcher makes of Slurm's variables. These need no Slurm."""

import pytest

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.config.slurm import first_node
from ft_supervisor.errors import BadInput

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURMD_NODENAME": "127.0.0.5",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "127.0.0.[4-6]",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "1",
}


def rendezvous(*flags, **variables):
    return job_spec([*flags, __file__], STEP | variables).rendezvous


def test_a_step_needs_no_flag():
    found = rendezvous()
    assert (found.min_nodes, found.max_nodes, found.endpoints[0][0], found.is_host) == (3, 3, "127.0.0.4", False)
    assert rendezvous(SLURM_NODEID="0", SLURM_PROCID="0").is_host
    assert (rendezvous("--nnodes=1:2").max_nodes, rendezvous("--nnodes=2:9").max_nodes) == (2, 3)


def test_steps_requeues_and_jobs_meet_apart():
    changes = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_RESTART_COUNT": "1"}, {"SLURM_JOB_ID": "8"}]
    found = [rendezvous("--rdzv-id=same", **each) for each in changes]
    assert len({each.endpoints for each in found}) == len({each.key for each in found}) == 4


def test_flags_win():
    assert rendezvous("--standalone") is rendezvous("--nnodes=1") is rendezvous(PET_NNODES="1") is None
    assert rendezvous("--nnodes=3", "--rdzv-backend=c10d", "--rdzv-endpoint=a:1").endpoints == (("a", 1),)
    assert rendezvous("--nnodes=3", "--master-addr=a", "--node-rank=2").backend == "static"
    assert rendezvous("--master-port=1234").endpoints == (("127.0.0.4", 1234),)


def test_a_shell_in_an_allocation_is_one_node():
    assert rendezvous(SLURM_PTY_PORT="1") is rendezvous(SLURM_STEP_ID="4294967290") is None


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ([], {"SLURM_STEP_NUM_TASKS": "24"}, "24 launchers on 3 nodes.*--ntasks-per-node=1"),
        (["--nnodes=3"], {"SLURM_STEP_NUM_TASKS": "24"}, "24 launchers on 3 nodes"),
        (["--nnodes=4"], {}, "--nnodes asks for 4 nodes, and this srun step has 3"),
        ([], {"SLURM_STEP_NODELIST": "[1-"}, "SLURM_STEP_NODELIST: .* is not a list of nodes"),
        ([], {"SLURM_PROCID": "x"}, "SLURM_PROCID: 'x' is not a number"),
    ],
)
def test_a_step_that_cannot_work_is_refused(flags, variables, cause):
    with pytest.raises(BadInput, match=cause):
        rendezvous(*flags, **variables)


def test_several_tasks_a_node_are_taken_where_nnodes_counts_them():
    assert rendezvous("--nnodes=24", SLURM_STEP_NUM_TASKS="24").min_nodes == 24


def test_the_first_node_of_a_list():
    lists = ["a", "a,b", "gpu[08-11,14],b", "rack[1-2]-n[3,5]", "n1,n[3-4]"]
    assert list(map(first_node, lists)) == ["a", "a", "gpu08", "rack1-n3", "n1"]
