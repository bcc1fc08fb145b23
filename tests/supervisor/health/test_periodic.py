"""The health command while the job trains, and the example that reads EC2's notice."""

import http.server
import os
import shutil
import subprocess
import threading

import pytest

from support.harness import ROOT

WAITS = ("--no-python", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
# Each run in training takes the next line of `answers`, and notes if another run is still there.
COMMAND = """
    echo $FT_HEALTH_PHASE >>phases
    [ $FT_HEALTH_PHASE = idle ] && exit 0
    [ -e pid ] && kill -0 $(cat pid) 2>/dev/null && touch overlapped
    echo $$ >pid
    answer=$(head -n 1 answers); sed -i 1d answers
    eval "${answer:-touch go}"
"""


def test_only_two_failures_in_a_row_count_and_a_run_that_hangs_is_ended_before_the_next(job):
    answers = [
        "exit 1",
        "exit 0",
        "exit 1",
        "exit 0",
        "sleep 900",
        "exit 1",
        "exit 3",
        "echo too hot; exit 2",
        "exit 0",
    ]
    job.write("answers", "\n".join(answers))
    flags = f"--ft-health-command=. ./{job.write('check', COMMAND)}", "--ft-health-interval=0.01"
    job.start(*flags, "--ft-health-timeout=2", *WAITS, ranks=1).finish()
    verdicts = "healthy unhealthy healthy unhealthy healthy unknown unhealthy unknown unhealthy healthy"
    assert [each["verdict"] for each in job.events("health")] == verdicts.split()
    (warning,) = [each["text"] for each in job.events("warning") if "is unhealthy" in each["text"]]
    assert "exited with 2: too hot. It cannot be drained" in warning and warning.endswith("The job goes on.")
    first, *later = (job.folder / "phases").read_text().split()
    assert (first, set(later), (job.folder / "overlapped").exists()) == ("idle", {"training"}, False)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize(
    ("of_token", "of_notice", "exit_code"), [(200, 404, 0), (200, 200, 1), (200, 500, 3), (403, 200, 3)]
)
def test_the_ec2_example_fails_only_on_a_notice(of_token, of_notice, exit_code):
    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.answer(of_token if self.path == "/latest/api/token" else 400)

        def do_GET(self):
            asked = self.path, self.headers["X-aws-ec2-metadata-token"]
            self.answer(of_notice if asked == ("/latest/meta-data/spot/instance-action", "text") else 401)

        def answer(self, status):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"text")

    with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        mock = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}/"}
        done = subprocess.run(ROOT / "examples" / "ec2_spot_notice.sh", env=os.environ | mock)
        server.shutdown()
    assert done.returncode == exit_code
