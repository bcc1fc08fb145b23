"""What the launcher tells every process of a job through its environment."""

import os

FEATURES = "FT_SUPERVISOR_FEATURES"
RUN_FOLDER = "FT_SUPERVISOR_RUN_FOLDER"
STORE_PORT = "FT_SUPERVISOR_STORE_PORT"  # scripts overwrite MASTER_PORT
JOB = "FT_SUPERVISOR_JOB"
SOCKET = "FT_SUPERVISOR_SOCKET"
ATTEMPT = "FT_SUPERVISOR_ATTEMPT"
RANK = "FT_SUPERVISOR_RANK"  # scripts overwrite RANK, so the launcher keeps its own number for a rank apart
LOCAL_RANK = "FT_SUPERVISOR_LOCAL_RANK"
GOES_ON = "FT_SUPERVISOR_GOES_ON"
SEED = "FT_SUPERVISOR_SEED"
RESUME_ANYWAY = "FT_RESUME_ANYWAY"  # under another launcher, users set it themselves
MAX_SKIPS = "FT_SUPERVISOR_MAX_SKIPS"
ON_SPIKE = "FT_SUPERVISOR_ON_SPIKE"
HAS_FAULTS = "FT_SUPERVISOR_HAS_FAULTS"  # a rank must wait for its injected faults before it starts
DRILL_FOLDER = "FT_DRILL_FOLDER"  # from `ftctl drill`, through the launcher
ADAPTERS = ("hydra", "lightning", "nvidia", "spawn", "transformers", "wandb")
STARTUP_PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup", "path")


def features() -> list[str]:
    """Return the adapters that are on, "probe", "compile", "waits" and "nccl-waits", and "trace" in a drill."""
    return os.environ.get(FEATURES, "").split()


def job() -> str | None:
    """Return what tells a job of several nodes from any other. None in a job that can have only one."""
    return os.environ.get(JOB)


def run_folder() -> str | None:
    """Return the folder for what belongs to the run id, which may not exist yet. None outside `ft_launcher`."""
    return os.environ.get(RUN_FOLDER)


def launch() -> str | None:
    """Return what tells this launch from any other, and is the same in all its attempts. None outside `ft_launcher`."""
    return job() or os.environ.get(SOCKET)


def goes_on() -> bool:
    """Say whether the launch asks for an earlier one's state, as `--ft-run-id` and a Slurm requeue do."""
    return GOES_ON in os.environ


def resumes_anyway() -> bool:
    """Say whether the user wants an earlier launch's state even if another training made it."""
    return os.environ.get(RESUME_ANYWAY, "").lower() in ("1", "on", "true", "yes")


def seed() -> int | None:
    """Return the value of `--ft-seed` with which the global generators would begin as they did in this attempt."""
    return int(os.environ[SEED]) if SEED in os.environ else None


def max_skips() -> int:
    return int(os.environ.get(MAX_SKIPS, 0))
