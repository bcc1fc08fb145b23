#!/bin/bash
# sbatch elastic.sbatch [launcher flags] train.py [its arguments]
# A script with no Run, adapter or heartbeats runs once. If it resumes by itself, give --max-restarts.
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill

# Two nodes train and the third is a warm spare. Once that is used, the job can still shrink to one.
# srun's flags keep Slurm from ending the others when a node or its launcher goes.
srun --no-kill --kill-on-bad-exit=0 --wait=0 ft_launcher --nnodes 1:2 --nproc-per-node 8 "$@"
