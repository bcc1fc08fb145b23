"""The launcher's exit codes. A rank that exits with `STOPPED` or `UNRECOVERABLE` asks for that outcome."""

FINISHED = 0
OUT_OF_RESTARTS = 1
BAD_INPUT = 2
DRAINED = 69  # the job goes on without this node
INTERNAL_ERROR = 70
UNHEALTHY = 71  # only in the pod of a Kubernetes job, which another pod may do better. Elsewhere it is `UNRECOVERABLE`
STOPPED = 75
UNRECOVERABLE = 93
INTERRUPTED = 130
