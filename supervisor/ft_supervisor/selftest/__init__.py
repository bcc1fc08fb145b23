"""`ftctl selftest`: drills a built-in job on the user's GPUs, and judges each recovery."""
