#!/bin/bash
# sbatch plain.sbatch [launcher flags] train.py [its arguments]
# A script with no Run, adapter or heartbeats runs once. If it resumes by itself, give --max-restarts.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# The launcher finds the other nodes, and saves and requeues before the time limit. It needs no trap and no --signal.
srun --kill-on-bad-exit=0 --wait=0 ft_launcher --nproc-per-node 8 "$@"
