"""State that no `state_dict` has comes back after real faults: in hooks, adapters, attributes and changed layers."""

import pytest

from support.harness import JOBS

SCRIPT = JOBS / "hidden_state.py"
KINDS = "powersgd", "late-powersgd", "slots", "closure", "attributes", "pruned", "compiled", "adalora"
KINDS += "forward", "optimizer"


def digests(job, *arguments, ranks):
    job.start("--max-restarts", 99, *arguments, ranks=ranks).finish()
    assert "exact" not in job.stderr and "cannot be saved" not in job.stderr
    return sorted(job.stdout.splitlines()[-ranks * len(set(arguments) & set(KINDS)) :])


@pytest.mark.parametrize(
    "kinds, ranks, flags, origin",
    [
        (("powersgd",), 2, ("--ft-snapshot-budget", 100), "snapshot"),
        pytest.param(KINDS, 2, ("--ft-snapshot-budget", 100, "--ft-rescue", "off"), "snapshot", marks=pytest.mark.long),
        pytest.param(KINDS, 3, ("--ft-snapshot-budget", 0, "--ft-rescue", "on"), "rescued", marks=pytest.mark.long),
        pytest.param(KINDS, 3, ("--ft-snapshot-budget", 0, "--ft-rescue", "off"), "checkpoint", marks=pytest.mark.long),
    ],
)
@pytest.mark.timeout(600)
def test_run_resumes_it_twice_to_the_same_bits(job, kinds, ranks, flags, origin):
    clean = digests(job, SCRIPT, "clean", "no", *kinds, ranks=ranks)
    assert len({each.split()[2] for each in clean}) >= len(kinds) - 1
    assert digests(job, *flags, SCRIPT, "killed", "kill", *kinds, ranks=ranks) == clean
    resumes = [each for each in job.events("resumed") if each["step"] < 12]
    assert [each["origin"].split()[0] for each in resumes] == [origin] * 2 * len(kinds)
    assert not list(job.folder.glob("killed-powersgd/step-00000012.1"))  # a finished training is not saved again
