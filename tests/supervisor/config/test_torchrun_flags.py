"""`ft_launcher` has the flags of the installed torchrun."""

import pytest
import torch
from torch.distributed.run import get_args_parser

from ft_supervisor.config import command_line
from ft_supervisor.config.flags import TORCHRUN_FLAGS

ABOUT_TORCHRUN_ITSELF = ("help", "print_completion")
THEIRS = [each for each in get_args_parser()._actions if each.option_strings and each.dest not in ABOUT_TORCHRUN_ITSELF]
# We have these with any torch. Each is in torchrun by this release.
LATER = {"shutdown_timeout": "2.13", "log_line_prefix_template": "2.16", "exit_barrier_timeout": "2.16"}
VALUES = {"start_method": "fork", "numa_binding": "node", "signals_to_handle": "SIGUSR2", "rdzv_conf": "a=1"}


def test_we_have_torchruns_flags_and_no_others():
    to_come = {name for name, release in LATER.items() if torch.__version__ < release}
    assert {flag.name for flag in TORCHRUN_FLAGS} == {action.dest for action in THEIRS} | to_come


@pytest.mark.parametrize("action", THEIRS, ids=lambda action: action.dest)
def test_every_spelling_and_variable_sets_its_flag(action):
    value = None if action.nargs == 0 else VALUES.get(action.dest, "3")
    found = [command_line.parse([spelling, *filter(None, [value]), "x.py"], {}) for spelling in action.option_strings]
    found.append(command_line.parse(["x.py"], {f"PET_{action.dest.upper()}": value or "1"}))
    if value:
        found.append(command_line.parse([f"{action.option_strings[-1]}={value}", "x.py"], {}))
    assert all(each == found[0] for each in found)
    default = command_line.parse(["x.py"], {}).torchrun
    assert [name for name, each in found[0].torchrun.items() if each != default[name]] == [action.dest]
