"""What runs beside the job: the launcher, its rank monitor and warm start, and `ftctl`."""
