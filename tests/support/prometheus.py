"""A real Prometheus with the files in `deploy/monitoring`."""

import contextlib
import json
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request

import pytest

from support.harness import ROOT
from support.runner import wait_until

MONITORING = ROOT / "deploy" / "monitoring"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def get(url, **headers):
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=100) as answer:
        return answer.read().decode()


@contextlib.contextmanager
def prometheus(folder, targets, interval="1s", change_rules=lambda text: text):
    """Yield a function that asks it. It has the shipped configuration but for the targets and the pace."""
    config = (MONITORING / "prometheus.yml").read_text().replace('["127.0.0.1:9464"]', json.dumps(targets))
    (folder / "prometheus.yml").write_text(config.replace("15s", interval))
    (folder / "alerts.yml").write_text(change_rules((MONITORING / "alerts.yml").read_text()))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with open(log := folder / "prometheus.log", "w") as output:
        process = subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=output)
    try:
        wait_until(lambda: "Server is ready" in log.read_text(), log.read_text, lambda: process.poll() is not None)
        address = wait_until(lambda: re.search(r'"Listening on" address=(127\.0\.0\.1:\d+)', log.read_text()))[1]
        url = f"http://{address}/api/v1/query?query="

        def ask(query):
            time.sleep(0.1)  # the caller may ask again and again
            return json.loads(get(url + urllib.parse.quote(query)))["data"]["result"]

        yield ask
    finally:
        process.kill()
        process.wait()
