"""A mistake on the command line is refused in one line that names the cause."""

import pytest

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput

CASES = [
    ("--nproc-per-nod3 2 train.py", "did you mean --nproc-per-node?"),
    ("--ft-rank-heartbeat-timeout -2 train.py", "'-2' is negative"),
    ("--ft-rank-heartbeat-timeout soon train.py", "is not a duration"),
    ("--ft-rank-heartbeat-timeout nan train.py", "is not a duration"),
    ("--ft-rank-section-timeouts step train.py", "is not name:duration"),
    ("--ft-warm-start=of train.py", "did you mean off?"),
    ("--ft-snapshot-budget 200% train.py", "above 100"),
    ("--max-restarts 1.5 train.py", "not a whole number"),
    ("--max-restarts", "needs a value"),
    ("--nproc-per-node 0 train.py", "below 1"),
    ("--signals-to-handle SIGKILL train.py", "cannot be used to stop"),
    ("--nnodes 2 --standalone train.py", "--standalone runs one node"),
    ("--nnodes 2 --node-rank 2 train.py", "needs more nodes than --nnodes 2"),
    ("--nnodes 2 --rdzv-backend etcd --rdzv-conf user=ft train.py", "needs both user and password_file"),
    ("--nnodes 2 --rdzv-backend etcd --rdzv-conf ttl=1 train.py", "at least the node timeout, which is 5 s"),
    ("--standalone", "no script was given"),
    ("trian.py", "did you mean train.py?"),
    ("-m trian", "no module 'trian'"),
    ("--no-python train.py", "not a program that can be run"),
    ("--ft-run-id ../up train.py", "cannot be the name of a folder"),
    ("--ft-cfg-path none.yaml train.py", "cannot read the configuration none.yaml"),
    ("--logs-specs nothing train.py", "no torchrun.logs_specs plug-in"),
]


@pytest.mark.parametrize(("arguments", "cause"), CASES)
def test_a_mistake_is_refused_in_one_line_and_nothing_is_written(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('started', 'w')")
    with pytest.raises(BadInput) as refusal:
        job_spec(arguments.split(), {})
    assert cause in str(refusal.value) and "\n" not in str(refusal.value)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    "flag",
    [
        "--rdzv-conf=user=ft,password=sesame",
        "--rdzv-conf=etcd_password=open,sesame",
        "--rdzv-conf=user=ft,password_file=sesame",
        "--rdzv-endpoint=https://ft:sesame@etcd:2379",
    ],
)
def test_a_password_on_the_command_line_is_refused_and_not_repeated(flag):
    with pytest.raises(BadInput, match="password_file") as refusal:
        job_spec(["--nnodes=2", "--rdzv-backend=etcd", flag, __file__], {})
    assert "sesame" not in str(refusal.value)
