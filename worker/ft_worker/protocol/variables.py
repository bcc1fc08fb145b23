"""What the launcher tells every process of a job through its environment."""

import os

FEATURES = "FT_SUPERVISOR_FEATURES"
RUN_FOLDER = "FT_SUPERVISOR_RUN_FOLDER"
STORE_PORT = "FT_SUPERVISOR_STORE_PORT"  # scripts overwrite MASTER_PORT
JOB = "FT_SUPERVISOR_JOB"
HAS_FAULTS = "FT_SUPERVISOR_HAS_FAULTS"  # some are scheduled, so a rank must not start before it has them
DRILL_FOLDER = "FT_DRILL_FOLDER"  # from `ftctl drill`, through the launcher
ADAPTERS = ("lightning", "nvidia", "spawn", "transformers", "wandb")
STARTUP_PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup", "path")


def features() -> list[str]:
    """Return the adapters that are on, "probe", "waits" if the probe is to time them, and "trace" in a drill."""
    return os.environ.get(FEATURES, "").split()


def job() -> str | None:
    """Return what tells a job of several nodes from any other. None in a job that can have only one."""
    return os.environ.get(JOB)


def run_folder() -> str | None:
    """Return the folder for what belongs to the run id, which may not exist yet. None outside `ft_launcher`."""
    return os.environ.get(RUN_FOLDER)
