"""`launch`: checks its input, runs the job, and turns the launcher's end into a result or an exception."""

import contextlib
import itertools
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NoReturn, TypeVar, cast

from ft_supervisor.config import command_line, log_root, slurm
from ft_supervisor.config.job_spec import JobSpec, job_spec
from ft_supervisor.errors import BadInput
from ft_supervisor.events import console
from ft_supervisor.from_python import keywords, launcher_process, rank
from ft_supervisor.from_python.call import PickledCall
from ft_supervisor.from_python.launcher_process import Ended
from ft_worker.protocol import env_vars, exit_codes, files
from ft_worker.protocol.user_code import is_user_file
from ft_worker.training import submitit_task

_T = TypeVar("_T")
_STOPS = (exit_codes.STOPPED, exit_codes.INTERRUPTED, exit_codes.DRAINED)


class JobFailed(RuntimeError):
    """The job has ended without a result. If a rank of this node raised an exception, that is the `__cause__`.

    Attributes:
        exit_code: The launcher's.
        rank: The culprit of the last fault, or None.
    """

    def __init__(self, text: str, exit_code: int = exit_codes.OUT_OF_RESTARTS, rank: int | None = None) -> None:
        super().__init__(text)
        self.exit_code, self.rank = exit_code, rank


def launch(
    fn: Callable[..., _T], *, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None, **flags: object
) -> dict[int, _T]:
    """Run `fn(*args, **kwargs)` in each rank of a supervised job, and return what this node's ranks return, by rank.

    Each other keyword is a flag of `ft_launcher` with underscores, such as `nproc_per_node=8` or `ft_run_id="base"`.
    Ctrl-C or SIGTERM saves the state and stops the job, and the same call resumes it.

    Raises:
        TypeError, ValueError: The input is bad, and nothing was started.
        JobFailed: The job has failed, and gets no further restart.
        KeyboardInterrupt: The job was stopped by Ctrl-C.
        SystemExit: The job was stopped in another way. The code is the launcher's.
    """
    if not callable(fn):
        raise TypeError(f"launch() needs a function, and got a {type(fn).__name__}. Write launch(train, args=(...))")
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise TypeError("args must be a tuple, as in args=(config,), and kwargs a dict")
    if env_vars.SOCKET in os.environ:
        raise RuntimeError(
            "launch() was called inside a rank. Start the script with `python`. If the ranks import the module that "
            'calls it, put the call under `if __name__ == "__main__":`'
        )
    task = submitit_task.Task.of_this_process()
    with contextlib.ExitStack() as stack:
        try:
            options, spec = _check(keywords.as_flags(flags), is_submitits=task is not None)
            call_file = stack.enter_context(tempfile.TemporaryFile())
            call = PickledCall(rank.Call(fn, tuple(args), dict(kwargs or {})), call_file)
            script = _write_script(call, flags.get("log_dir"))
        except BadInput as error:
            raise ValueError(_with_keywords(str(error))) from None
        if spec.is_run_id_new:  # under a reused id, a launch takes the state of the same unfinished training only
            options.append(f"--rdzv-id={call.name}")
        # The files have no names, so nothing is left of them however the caller ends.
        outcomes = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(spec.ranks)]
        paths = os.pathsep.join(f"/proc/{os.getpid()}/fd/{each.fileno()}" for each in (call_file, *outcomes))
        environment = {**os.environ, rank.FILES: paths, "PYTHONPATH": _python_path()}
        arguments = [*options, "--", script, *([] if _is_interactive() else sys.argv[1:])]
        ended = launcher_process.run(arguments, environment, spec.stop_signals)
        if ended.exit_code in _STOPS or -ended.exit_code in spec.stop_signals:
            _leave_stopped(ended, task)
        if ended.exit_code:
            raise _failure(ended, outcomes, call)
        if ended.signals:  # it came as the job finished, and is still meant for the caller
            _leave_stopped(ended, task)
        return cast("dict[int, _T]", _results(ended, outcomes, call))


def _is_interactive() -> bool:
    return not hasattr(sys.modules["__main__"], "__file__")


def _check(given: list[str], is_submitits: bool) -> tuple[list[str], JobSpec]:
    """Return the flags with those that this kind of caller needs, and their job. Raise BadInput."""
    # A notebook's Slurm job is its server's. submitit has its own rules for a requeue, and gets it afterwards.
    options = ["--ft-requeue=off"] * _is_interactive() + given + ["--ft-requeue=off"] * is_submitits
    if is_submitits:
        handled = slurm.signals_to_handle(command_line.parse([*options, __file__], os.environ), os.environ)
        names = sorted({each.name for each in (*handled, *submitit_task.warning_signals())})
        options.append(f"--signals-to-handle={','.join(names)}")
    return options, job_spec([*options, __file__], os.environ)


def _with_keywords(text: str) -> str:
    """Name the flag that an error is about as the caller has written it."""
    return re.sub(r"^--([\w-]+)", lambda found: found[1].replace("-", "_"), text)


def _write_script(call: PickledCall, log_dir: object) -> str:
    """Return its path, which is the same for the same call."""
    if not (isinstance(log_dir, str | os.PathLike) and (root := os.fsdecode(log_dir)) not in ("", os.devnull)):
        root = log_root.choose()
        if root != log_root.DEFAULT:
            log_root.make(root)
    path = os.path.abspath(os.path.join(root, ".launch", f"{call.name}-{call.digest}.py"))
    try:
        files.write_atomically(path, call.script, make_folder=True)
    except OSError as error:
        raise BadInput(f"cannot write to {root}: {error.strerror}. Choose another folder with log_dir") from None
    return path


def _python_path() -> str:
    """Return the caller's folders that come before the installed libraries. A rank adds the rest at the end."""
    first = itertools.takewhile(lambda each: not each.endswith(("site-packages", "dist-packages")), sys.path)
    folders = [os.path.abspath(each) for each in first if not re.search(r"/python3\d+t?\.zip$", each)]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join(dict.fromkeys([*(each for each in folders if is_user_file(f"{each}/")), *inherited]))


def _leave_stopped(ended: Ended, task: submitit_task.Task | None) -> NoReturn:
    """Let the signal do to the caller what it has been kept from, or else exit as a stopped `Run` does."""
    stop = ended.events.stop
    number = ended.signals[0] if ended.signals else signal.Signals[stop.signal] if stop else None
    if task and number and number != signal.SIGINT:
        task.requeue_after(number)
        if os.environ.get("SLURM_PROCID", "0") != "0":  # srun may be set to end the first task when another fails
            raise SystemExit(0)
    elif number and ended.signals and callable(handler := signal.getsignal(number)):
        handler(number, None)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(ended.exit_code if ended.exit_code in _STOPS else exit_codes.STOPPED)


def _outcomes(ended: Ended, outcomes: Sequence[IO[bytes]]) -> dict[int, rank.Outcome | None]:
    """Return those of this node's ranks in the job's last attempt. A spare has none."""
    started, end = ended.events.started, ended.events.ended
    if not (started and end and started.attempt == end.attempt):
        return {}
    return {number: rank.read_outcome(each, end.attempt) for number, each in enumerate(outcomes, started.first_rank)}


def _results(ended: Ended, outcomes: Sequence[IO[bytes]], call: PickledCall) -> dict[int, object]:
    results = {}
    for number, outcome in _outcomes(ended, outcomes).items():
        results[number] = outcome and rank.unpack(outcome.value, call.definitions)  # it has none after `sys.exit()`
        if outcome and outcome.kind == "unpicklable":
            text = f"the job has finished, but what rank {number} returned cannot be sent back: {results[number]}"
            raise JobFailed(text, exit_codes.FINISHED, number)
    return results


def _failure(ended: Ended, outcomes: Sequence[IO[bytes]], call: PickledCall) -> Exception:
    end, fault = ended.events.ended, ended.events.fault
    code = ended.exit_code if ended.exit_code > 0 else 128 - ended.exit_code
    text = end.summary if end else f"the launcher has exited with {code}."
    if code == exit_codes.BAD_INPUT:
        return ValueError(_with_keywords(text))
    if not (fault and end and fault.attempt == end.attempt):
        return JobFailed(text, code)
    text += f"\nThe last fault: {console.describe_fault(fault)}"
    if error := fault.error:
        text += f"\n\nTraceback of rank {fault.rank} (most recent call last):\n{error.stack}{error.type}: {error.text}"
    failure = JobFailed(text, code, fault.rank)
    outcome = _outcomes(ended, outcomes).get(-1 if fault.rank is None else fault.rank)
    with contextlib.suppress(Exception):  # many exceptions can be pickled, and not unpickled
        if outcome and outcome.kind == "raised":
            failure.__cause__ = cast(Exception, rank.unpack(outcome.value, call.definitions))
    return failure
