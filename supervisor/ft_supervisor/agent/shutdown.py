"""How a launcher ends: the last state on disk, an exit code, and a line that says how to go on."""

import signal
from typing import NamedTuple

from ft_supervisor.config import command_line, run_folder
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy.updates import JobEnd
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.snapshot_store import exit_save
from ft_supervisor.text import shell_join
from ft_worker.protocol import exit_codes


class ExitStatus(NamedTuple):
    exit_code: int
    summary: str
    closes_job: bool = False  # true on one node, and only when the whole job has ended


class Shutdown:
    def __init__(self, node: Node, program: list[str], arguments: list[str]) -> None:
        self._node, self._spec, self._program, self._arguments = node, node.spec, program, arguments

    def ended(self, end: JobEnd) -> ExitStatus:
        """The whole job has ended."""
        node, closes_job = self._node, self._node.rdzv.has_decided
        saved_step = node.snapshot_service.step_on_disk(max([end.saved_step or 0, *self._flush(end)]) or end.saved_step)
        if node.rdzv.wrong_job:  # after the flush, in which the others count on every node
            return self.parted(node.rdzv.wrong_job, None)
        if end.exit_code == exit_codes.FINISHED:
            node.desk.injector.warn_of_pending()
            run_folder.mark_as_finished(self._spec.run_folder)
        if end.summary:
            advice = f" {self._how_to_resume(end.uses_run, saved_step)}" * (end.exit_code == exit_codes.STOPPED)
            return ExitStatus(end.exit_code, end.summary + advice, closes_job)
        stopped = f"stopped by {node.stop.cause}."
        return ExitStatus(self._code(), f"{stopped} {self._how_to_resume(end.uses_run, saved_step)}", closes_job)

    def parted(self, parted: RendezvousClosed | None, attempt: Attempt | None) -> ExitStatus:
        """This node is out, and the job may go on."""
        node, command = self._node, self._command()
        if parted is None or not str(parted):
            left = f"{node.stop.cause}: this node has left the job."
            return ExitStatus(self._code(), f"{left} To join again or resume, run: {command}")
        if parted.exit_code != exit_codes.STOPPED:
            return ExitStatus(parted.exit_code, str(parted))
        how = "To try again" if attempt is None else "To resume from the last checkpoint"
        return ExitStatus(parted.exit_code, f"{parted} {how}, run: {command}")

    def _flush(self, end: JobEnd) -> list[int]:
        node = self._node
        return list(
            exit_save.save_on_exit(
                node.snapshot_service, node.rdzv, end, node.loop, node.log, lambda: node.stop.is_out_of_time
            )
        )

    def _code(self) -> int:
        return exit_codes.INTERRUPTED if self._node.stop.signal == signal.SIGINT else exit_codes.STOPPED

    def _how_to_resume(self, uses_run: bool, saved_step: int | None) -> str:
        if not uses_run:
            how = "To resume from the script's own checkpoints, if it has any"
        elif saved_step is None:
            how = "Nothing has been saved. To start again"
        else:
            how = f"To resume from step {saved_step}"
        return f"{how}, run: {self._command()}"

    def _command(self) -> str:
        """What the adapters keep belongs to the run id, which may be a new one, or a Slurm job's."""
        arguments = self._arguments
        if (run_id := run_folder.run_id_to_resume(self._spec)) not in (None, self._spec.settings.run_id):
            arguments = command_line.with_setting(arguments, "run_id", str(run_id))
        return shell_join([*self._program, *arguments])
