#!/bin/bash
# sbatch container.sbatch IMAGE.sif [launcher flags] train.py [its arguments]
# A script with no Run, adapter or heartbeats runs once. If it resumes by itself, give --max-restarts.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# A container has no squeue or scontrol, so this script tells the launcher the time limit, and requeues for it.
image=${1:?the first argument is the image}
shift
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e)
export SLURM_JOB_END_TIME

# With Pyxis: srun --container-image="$image" --container-mounts="$PWD:$PWD" --container-workdir="$PWD" ft_launcher ...
srun --kill-on-bad-exit=0 --wait=0 apptainer exec --nv "$image" ft_launcher --ft-requeue off --nproc-per-node 8 "$@"
status=$?

# This requeues whatever the script is. One that does not resume would start again: give that --no-requeue.
# A cancelled job is COMPLETING by now, and `scontrol requeue` would bring it back.
if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < 100)); then
    [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]] && scontrol requeue "$job"
fi
exit "$status"
