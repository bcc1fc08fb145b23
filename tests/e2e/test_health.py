"""What becomes of a job when one of its nodes is unhealthy."""

from support.harness import loopback_addresses


def verdicts(job):
    return [event["verdict"] for event in job.events("health")]


def test_a_node_that_is_unhealthy_after_a_fault_ends_a_job_of_one_node_with_93(job):
    check = "--ft-health-command=[ ! -e broken ] || { echo 'GPU 3 is too hot'; exit 1; }"
    job.start("--max-restarts", 10, check, "--no-python", "sh", "-c", "touch broken; kill -9 0", ranks=1).finish(93)
    assert verdicts(job) == ["healthy", "unhealthy"]
    assert len(job.events("attempt_started")) == 1
    assert "is unhealthy: --ft-health-command exited with 1: GPU 3 is too hot" in job.last_line


def test_a_node_that_is_unhealthy_after_a_fault_is_replaced_by_a_spare(make_job):
    host, sick, spare = (make_job(name) for name in ("host", "sick", "spare"))
    (address,) = loopback_addresses(1)
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={address}", "--rdzv-id=job"]
    script = "echo $RANK; until [ -e ../go ]; do [ -e broken ] && kill -9 0; sleep 0.05; done"

    def start(node):
        own = [f"--rdzv-conf=is_host={node is host}", f"--local-addr={address}", "--ft-health-command=[ ! -e broken ]"]
        return node.start("--max-restarts", 10, *flags, *own, "--no-python", "sh", "-c", script, ranks=1)

    start(host)
    start(sick).wait_for(lambda: sick.stdout)
    start(spare)
    host.wait_for(lambda: sum(len(each["nodes"]) for each in host.events("joined")) == 2)
    sick.write("broken", "")
    assert "is unhealthy" in sick.finish(93).last_line
    spare.wait_for(lambda: spare.stdout)
    host.write("../go", "")
    assert (host.finish().stdout, sick.stdout, spare.finish().stdout) == ("0\n0\n", "1\n", "1\n")
