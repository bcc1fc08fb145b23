"""How a launcher ends: the last state on disk, an exit code, and a line that says how to go on."""

import signal
from typing import NamedTuple

from ft_supervisor.config import command_line, run_folder
from ft_supervisor.control.injector import FaultInjector
from ft_supervisor.node.node import Node
from ft_supervisor.policy.updates import JobEnd
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.snapshot_store import exit_save
from ft_supervisor.text import shell_join
from ft_worker.protocol import exit_codes

_WEBHOOK = "$WEBHOOK_URL"


class ExitStatus(NamedTuple):
    exit_code: int
    summary: str
    closes_job: bool = False  # true on one node, and only when the whole job has ended


class Shutdown:
    def __init__(self, node: Node, injector: FaultInjector, program: list[str], arguments: list[str]) -> None:
        """`program` and `arguments` are the launcher's own command line."""
        self._node, self._spec, self._injector = node, node.spec, injector
        self._program, self._arguments = program, arguments

    def after_job_end(self, end: JobEnd) -> ExitStatus:
        """The whole job has ended. Save the state that is only in memory, and return how to exit."""
        node, closes_job, service = self._node, self._node.rdzv.has_decided, self._node.snapshot_service
        saved_step = service.step_on_disk(max([end.saved_step or 0, *self._save(end)]) or end.saved_step)
        if node.rdzv.wrong_job:  # after the save, in which the others count on every node
            return self.after_leaving(node.rdzv.wrong_job, has_run=False)
        if end.exit_code == exit_codes.FINISHED:
            self._injector.warn_of_pending()
            run_folder.mark_as_finished(self._spec.run_folder)
        if end.summary:
            advice = f" {self._how_to_resume(end.uses_run, saved_step)}" * (end.exit_code == exit_codes.STOPPED)
            return ExitStatus(end.exit_code, end.summary + advice, closes_job)
        stopped = f"stopped by {node.stop.cause}."
        return ExitStatus(self._stop_code(), f"{stopped} {self._how_to_resume(end.uses_run, saved_step)}", closes_job)

    def after_leaving(self, reason: RendezvousClosed | None, has_run: bool) -> ExitStatus:
        """This node is out, and the job may go on. Without a reason, the node has been asked to stop."""
        node, command = self._node, self._command()
        if reason is None or not str(reason):
            left = f"{node.stop.cause}: this node has left the job."
            return ExitStatus(self._stop_code(), f"{left} To join again or resume, {command}")
        if reason.exit_code != exit_codes.STOPPED:
            return ExitStatus(reason.exit_code, str(reason))
        how = "To resume from the last checkpoint" if has_run else "To try again"
        return ExitStatus(reason.exit_code, f"{reason} {how}, {command}")

    def _save(self, end: JobEnd) -> list[int]:
        node, saves = self._node, self._node.saves
        if not (end.unsaved or node.snapshot_service.unsaved()):
            return []
        with saves.saving_here():
            steps = exit_save.save_on_exit(
                node.snapshot_service,
                node.rdzv,
                end,
                node.loop,
                node.log,
                lambda: node.stop.is_out_of_time,
                saves.note_progress,
                saves.advice(),
            )
            return list(steps)

    def _stop_code(self) -> int:
        return exit_codes.INTERRUPTED if self._node.stop.signal == signal.SIGINT else exit_codes.STOPPED

    def _how_to_resume(self, uses_run: bool, saved_step: int | None) -> str:
        if not uses_run:
            how = "To resume from the script's own checkpoints, if it has any"
        elif saved_step is None:
            how = "Nothing has been saved. To start again"
        else:
            how = f"To resume from step {saved_step}"
        return f"{how}, {self._command()}"

    def _command(self) -> str:
        """Say which command resumes. It names the run id, since what the adapters keep belongs to that."""
        if self._node.log.tell_caller:
            return "make the same call of ft_supervisor.launch again."
        arguments = self._arguments
        if (run_id := run_folder.run_id_to_resume(self._spec)) not in (None, self._spec.settings.run_id):
            arguments = command_line.with_setting(arguments, "run_id", str(run_id))
        if "notify" in command_line.parse(arguments, {}).ft:  # the console is often kept as a log
            arguments = command_line.with_setting(arguments, "notify", _WEBHOOK)
        command = shell_join([*self._program, *arguments])
        return "run: " + command.replace(f"--ft-notify '{_WEBHOOK}'", f'--ft-notify "{_WEBHOOK}"')
