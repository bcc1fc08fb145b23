"""`ftctl drill`: runs a job with and without faults, and compares the two."""
