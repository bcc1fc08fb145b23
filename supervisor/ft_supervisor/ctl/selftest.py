"""`ftctl selftest`: makes this node the leader of a self-test or one of its followers, and cleans up after Ctrl-C."""

import signal
from pathlib import Path

from ft_supervisor.config import command_line, values

LAYOUTS = ["ddp", "fsdp2"]
EPILOG = """Any other flag goes to ft_launcher, as in: ftctl selftest --ft-rescue on

exit codes:
  0  every recovery held
  1  one did not, or the job fails with no fault
  2  bad input, or the test cannot run here
"""
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def selftest(folder: Path | None, only: str | None, timeout: str, launcher_flags: list[str]) -> int:
    # No other command should pay for loading NVML and the rendezvous.
    from ft_supervisor.selftest.leader import lead
    from ft_supervisor.selftest.runner import Runner
    from ft_supervisor.selftest.team import Team

    runner = Runner(launcher_flags, command_line.read(values.duration, timeout, "--timeout"))
    handlers = {each: signal.getsignal(each) for each in _INTERRUPTS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        for number in handlers:
            signal.signal(number, _interrupt)
        team = Team(runner)
        return team.follow() if runner.number else lead(team, runner, folder, [only] if only else LAYOUTS)
    except KeyboardInterrupt:
        runner.remove_folder()  # on every node, since the others' launchers may write until they are killed
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    """A second signal must not cut the clean-up short."""
    for number in _INTERRUPTS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
