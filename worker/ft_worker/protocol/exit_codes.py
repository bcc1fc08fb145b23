"""The launcher's exit codes. A rank that exits with `STOPPED` or `UNRECOVERABLE` asks for that outcome."""

FINISHED = 0
OUT_OF_RESTARTS = 1
BAD_INPUT = 2
STOPPED = 75
UNRECOVERABLE = 93
INTERRUPTED = 130
