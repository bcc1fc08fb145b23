"""Reading a schedule of injected faults."""

import re
import textwrap

import pytest

from ft_supervisor.config import faults
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from support.harness import TOY


def test_a_schedule_reads_the_same_from_a_flag_and_from_yaml_and_its_seed_fixes_the_faults(tmp_path):
    text = """
    fault_tolerance:
      inject:
        - {kind: Busy_Loop, rank: 1, step: 20, seconds: 1m}
        - kind: random
          count: 5
          step: 100-200
        - exit:code=7:during=save
    """
    flag = "busy-loop:rank=1:step=20:seconds=60, random:count=5:step=100-200, exit:code=7:during=save"
    (path := tmp_path / "faults.yaml").write_text(textwrap.dedent(text))
    entries = job_spec(["--ft-cfg-path", str(path), str(TOY)], {}).settings.inject
    assert entries == job_spec(["--ft-inject", flag, str(TOY)], {}).settings.inject
    drawn = faults.draw(entries, 1, can_freeze=True)
    assert faults.draw(entries, 1, can_freeze=True) == drawn != faults.draw(entries, 2, can_freeze=True)
    assert len({each.step for each in drawn if each.step in range(100, 201)}) == 5


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ("freez", "did you mean freeze?"),
        ("kill:20", "'20' is not field=value"),
        ("kill:stpe=2", "did you mean step?"),
        ("kill:step=0", "step: '0' is below 1"),
        ("kill:step=9-3", "ends before it begins"),
        ("kill:code=3", "kill takes no code"),
        ("kill:count=3:step=1-2", "needs a range of that many steps"),
        ("kill:rank=0:node=a", "a rank or a node, not both"),
        ("kill:rank=2", "there is no rank 2. The ranks are 0 to 1"),
        ("slowdown:during=save", "cannot come during a save"),
        ("setup-hang:step=3", "not in a step or a save"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(schedule, cause):
    with pytest.raises(BadInput, match=re.escape(cause)):
        job_spec(["--nproc-per-node", "2", "--ft-inject", schedule, str(TOY)], {})
