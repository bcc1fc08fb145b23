"""Running the job on this node: attempts, their ranks, and what each attempt needs."""
