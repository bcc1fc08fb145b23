"""A pytest plug-in with one fixture, `ft_job`, which runs a job under `ft_launcher` and breaks it."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from ft_supervisor.control.client import ControlClient
    from ft_supervisor.drill.launch import Launch

__all__ = ["Job", "ft_job"]

T = TypeVar("T")


class Job:
    """One start of `ft_launcher`. A wait fails the test if the job ends first, or after `timeout` seconds.

    Attributes:
        folder: What `{dir}` stands for.
        logs: The launcher's log folder, for `ftctl`.
    """

    # Imports are inside the functions, since pytest loads the plug-in for every project in the environment.

    def __init__(self, launch: "Launch", timeout: float) -> None:
        self._launch, self._timeout = launch, timeout
        self.folder, self.logs = launch.files, launch.logs

    @property
    def output(self) -> str:
        """All that the launcher and the ranks have printed."""
        return self._launch.output.read_text(errors="replace")

    def events(self, kind: str, **fields: object) -> list[dict[str, Any]]:
        """Return this start's events of a kind that have these values."""
        from ft_supervisor.events.reader import stream_records, upgrade

        wanted = {"kind": kind, **fields}.items()
        own = (each for each in stream_records(self.logs) if upgrade(each).time >= self._launch.started_at)
        return [each for each in own if all(each.get(key) == value for key, value in wanted)]

    def status(self) -> dict[str, Any]:
        """Return what `ftctl status --json` prints."""
        import msgspec

        from ft_supervisor.control.client import status

        return dict(msgspec.to_builtins(status(self._client())))

    def inject(self, kind: str, *, during_save: bool = False, **fields: object) -> None:
        """Do as `ftctl inject`, with its flags as keywords. Raise ValueError if the fault is refused."""
        from ft_supervisor.control import actions
        from ft_supervisor.errors import BadInput

        given = {name: str(value) for name, value in fields.items()} | ({"during": "save"} if during_save else {})
        try:
            actions.inject(self._client(), kind, given, self._timeout)
        except BadInput as error:
            raise ValueError(str(error)) from None

    def wait_for_event(self, kind: str, **fields: object) -> dict[str, Any]:
        return self._wait_for(f"an event {kind} {fields}", lambda: self.events(kind, **fields))[0]

    def wait_for_step(self, step: int) -> None:
        """Return once all ranks have finished it."""
        self._wait_for(f"step {step}", lambda: (self.status()["step"] or 0) >= step)

    def wait(self) -> int:
        """Return the launcher's exit code."""
        self._wait_for("the end of the job", lambda: self._launch.process.poll() is not None)
        return self._launch.process.returncode

    def _client(self) -> "ControlClient":
        from ft_supervisor.control.client import ControlClient

        self.wait_for_event("listening")
        return ControlClient(self.logs)

    def _wait_for(self, what: str, condition: Callable[[], T]) -> T:
        __tracebackhide__ = True
        deadline = time.monotonic() + self._timeout
        while True:
            code, is_late = self._launch.process.poll(), time.monotonic() > deadline
            if result := condition():
                return result
            if code is not None or is_late:
                why = f"{self._timeout:g} s have passed" if code is None else f"the job has exited with {code}"
                pytest.fail(
                    "\n".join([f"waited for {what}, and {why}. Its output ends:", *self._launch.last_lines(30)])
                )
            time.sleep(0.02)


@pytest.fixture
def ft_job(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Job]]:
    """Give a function that starts `ft_launcher` with its arguments, and returns a `Job`. All end with the test.

    `{dir}` in an argument stands for a new folder, or with `after=job` for that job's. `inject` and `seed` schedule
    faults as `--ft-inject` does, `env` adds variables, and `timeout` bounds each wait.
    """
    from ft_supervisor.drill.launch import Launch

    launches: list[Launch] = []

    def start(
        *arguments: object,
        inject: str | None = None,
        seed: int | None = None,
        after: Job | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 300.0,
    ) -> Job:
        flags = [
            f"--ft-{name}={value}" for name, value in (("inject", inject), ("inject-seed", seed)) if value is not None
        ]
        home = after.folder.parent if after else tmp_path_factory.mktemp("ft_job")
        launches.append(Launch(home, list(map(str, arguments)), flags, env))
        return Job(launches[-1], timeout)

    yield start
    for each in launches:
        each.kill()
