"""The errors that saving and loading state raise."""


class CheckpointError(Exception):
    """Checkpoints cannot be saved or loaded as asked, and trying again will not help."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not what was written."""


class SaveFailed(OSError):
    """A checkpoint was not written. All ranks raise it, and the folder is as it was."""
