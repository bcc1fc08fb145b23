"""Keeps a training's TensorBoard log in one folder, with each point once.

Trainer's callback opens a new file, by default in a folder named after the time, before it is known which training this
is. So the writer is moved afterwards, and the events that the resumed training will log again are cut from the files.
"""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import msgspec

from ft_worker.adapters import event_files, record_files
from ft_worker.adapters.event_files import IsUndone
from ft_worker.protocol import files
from ft_worker.protocol.client import notice
from ft_worker.state.stateful import is_instance


class _Log(msgspec.Struct):
    folder: str
    first_file: str

    @property
    def suffix(self) -> str:
        """Of the later files. The folder may have other trainings' files too."""
        return f".{files.digest(self.first_file)}"


def continue_log(trainer: Any, state_folder: Path, is_undone: IsUndone | None) -> None:
    """Call it on rank 0 after `on_train_begin`. `is_undone` is None if the training starts from its beginning."""
    kind = "transformers.integrations.integration_utils", "TensorBoardCallback"
    for number, callback in enumerate(each for each in trainer.callback_handler.callbacks if is_instance(each, *kind)):
        if folder := getattr(callback.tb_writer, "log_dir", None):
            try:
                _continue(callback, Path(folder).absolute(), state_folder / f"tensorboard-{number}.json", is_undone)
            except OSError as error:
                notice(f"TensorBoard may show this training in pieces, or some steps twice: {error}.")


def _continue(callback: Any, folder: Path, record: Path, is_undone: IsUndone | None) -> None:
    if (new := event_files.own_file(folder)) is None:
        return  # it is in an object store
    log = _read(record)
    earlier = [] if log is None else [each for each in _files_of(log) if each != new]
    if log is None or not earlier:
        record_files.write(record, msgspec.json.encode(_Log(str(folder), new.name)).decode())
        return
    # A writer that has been closed opens a new file at its next use.
    (writer := callback.tb_writer).close()
    writer.log_dir = callback.logging_dir = log.folder
    writer.filename_suffix += log.suffix
    if is_undone is None:
        shutil.move(new, Path(log.folder, new.name + log.suffix))
        for each in earlier:
            each.unlink()
    else:
        new.unlink()  # it has only what an earlier attempt has logged too, such as the arguments
        for each in earlier:
            event_files.cut(each, is_undone)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _read(record: Path) -> _Log | None:
    try:
        return msgspec.json.decode(record_files.read(record), type=_Log)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _files_of(log: _Log) -> list[Path]:
    found = Path(log.folder).glob(event_files.PATTERN)
    return [each for each in found if each.name == log.first_file or each.name.endswith(log.suffix)]
