"""wandb makes temporary folders as it is imported. That keeps it out of the template, and a killed rank leaves them."""

import functools
import tempfile


def postpone(owner: object, name: str, suffix: str) -> None:
    if isinstance(folder := getattr(owner, name, None), tempfile.TemporaryDirectory):
        folder.cleanup()
        setattr(owner, name, _MadeOnFirstUse(suffix))


class _MadeOnFirstUse:
    def __init__(self, suffix: str) -> None:
        self._suffix = suffix

    @functools.cached_property
    def _folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(self._suffix)

    @property
    def name(self) -> str:
        return self._folder.name

    def cleanup(self) -> None:
        if "_folder" in vars(self):
            self._folder.cleanup()
