"""The errors that saving and loading state raise."""


class CheckpointError(Exception):
    """Checkpoints cannot be saved or loaded as asked, and trying again will not help."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not what was written."""


class SaveFailed(OSError):
    """A checkpoint was not written. All ranks raise it, and the folder is as it was."""


class SharedError(Exception):
    """One rank has failed between two exchanges, and all ranks raise this in the second."""


class StoreUnreachable(ConnectionError):
    """This rank can no longer tell the others anything."""


class DiskError(OSError):
    """The disk has kept failing on `filename`. The file may well be whole, and a later try may work."""

    def __str__(self) -> str:
        return f"the disk keeps failing on {self.filename}: {self.strerror}"


class NonFiniteState(FloatingPointError):
    """The weights, the optimizer's state or an average of the weights hold NaN or an infinity."""

    def __init__(self, step: int, problem: str) -> None:
        super().__init__(step, problem)
        self.step, self.problem = step, problem

    def __str__(self) -> str:
        return f"the state of step {self.step} is not finite: {self.problem}"
