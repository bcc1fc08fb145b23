"""A toy job whose saves take as long as a test wants, and a launcher whose default times are scaled down to match."""

import sys

SIZE = 24 * 4 << 17  # of a checkpoint, in bytes, but for a few small tensors
HEAVY = {"net": "net[0].ballast = nn.ParameterList(nn.Parameter(torch.rand(1 << 17), False) for _ in range(24))"}
SHORT_GRACE = 4.0
# The user has given no --shutdown-timeout, and a job under Slurm times a save at once.
SCALED_LAUNCHER = [
    sys.executable,
    "-c",
    "from ft_supervisor import config, launcher, slurm\n"
    f"config.job_spec.DEFAULT_GRACE, slurm._TIME_A_SAVE_AT = {SHORT_GRACE}, 0.0\n"
    "launcher.main()",
]
