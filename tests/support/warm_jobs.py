"""A script that runs twice, and tells whether a library was preloaded."""

SAYS_PID = "import os\nimported_in = os.getpid()\n"
# It prints whether the library was preloaded, and fails once the launcher has standbys, to see a restart too.
TWICE = """
import os, sys, time
{imports}
os.write(1, f"{{os.environ['TORCHELASTIC_RESTART_COUNT']}} {{lib.imported_in != os.getpid()}} {{{shown}}}\\n".encode())
while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(900)
"""


def run_twice(job, imports="import lib", shown="''", *flags, ranks=1):
    job.start(
        "--max-restarts", 10, *flags, job.write("twice.py", TWICE.format(imports=imports, shown=shown)), ranks=ranks
    )
    job.wait_for(lambda: job.stdout.count("\n") == ranks)
    job.wait_for_event("standbys_ready")
    job.signal_rank(0)
    return sorted(line.split() for line in job.finish().stdout.splitlines())


def warmth(job):
    return [event["is_warm"] for event in job.events("attempt_started")]
