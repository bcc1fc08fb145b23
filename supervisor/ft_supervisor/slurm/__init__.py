"""What Slurm knows about the job: its nodes, its time limit, and whether to requeue it."""
