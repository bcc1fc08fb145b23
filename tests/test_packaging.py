"""What each package may import, as far as `lint-imports` cannot see it: in strings, and at run time."""

import subprocess
import sys

from support.harness import ROOT


def test_the_worker_never_imports_the_supervisor():
    assert [path for path in ROOT.glob("worker/**/*.py") if "ft_supervisor" in path.read_text()] == []


def test_the_launcher_and_ftctl_check_their_input_without_importing_torch():
    program = "import sys, ft_supervisor.launcher, ft_supervisor.ctl.main; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
