"""What the webhook is told, how often, and by which node."""

import re
import socket

import pytest

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from ft_supervisor.events import console, schema
from ft_supervisor.policy import notifications
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.notifications import RateLimit, Speaker, speaker
from ft_supervisor.policy.updates import AdmitNodes, CreateJob, JobTerms, LeaveJob, NodeDesc
from ft_supervisor.sidecar import webhook
from support.runner import wait_until
from support.webhook import TOKEN, WebhookServer

END = schema.JobEnded(0, "finished.", closes_job=True)


def straggler(rank=1, node="a", **fields):
    return schema.Straggler(rank, 0.03, 0.02, 0.04, node, 5, **fields)


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(console, "say", (lines := []).append)
    return lines


def tell(url, *events):
    hook = webhook.Webhook(url)
    for event in events:
        event.run = "7"
        hook.handle(schema.to_record(event))
    hook.wait(100)


def test_a_stall_a_straggler_a_rollback_and_the_end_get_a_line_each_and_nothing_else_does():
    stall, back = schema.Stall(60.0, False, None, [], None), schema.RolledBack("spike", 9, 5, 0, "it has jumped", None)
    with WebhookServer() as server:
        tell(server.url, stall, straggler(is_echo=True), schema.Saved(5, "p", 1.0), straggler(), back, END)
    assert sorted(server.texts) == [
        "run 7 has ended, with exit code 0: finished.",
        "run 7: busy, but no step, forward pass or collective for 60.0 s.",
        "run 7: going back from step 9 to step 5: it has jumped.",
        "run 7: rank 1 (a) holds the others up: it spends 30 ms of a step outside collectives, and they 20 ms.",
    ]


def test_a_jobs_text_stays_text():
    with WebhookServer() as server:
        tell(server.url, straggler(node="<!channel> &amp; @here\n\x1b\udce9" + "<" * 5000))
    (text,) = server.texts
    assert "(&lt;!channel&gt; &amp;amp; @\u200bhere \\x1b\\udce9&lt;" in text
    assert "<" not in text and text.endswith("&lt;…")


def test_a_flood_is_counted_and_keeps_no_other_kind_back():
    with WebhookServer() as server:
        tell(server.url, *map(straggler, range(100)), schema.Stall(60.0, False, None, [], None), END)
    assert [sum(word in each for each in server.texts) for word in ("holds the others up", "no step")] == [5, 1]
    assert "run 7 has ended, with exit code 0: finished. Not posted: 95 stragglers." in server.texts


def test_the_latest_of_those_that_were_kept_back_is_posted_in_the_end(monkeypatch):
    monkeypatch.setattr(notifications, "_BURST", 1)
    monkeypatch.setattr(notifications, "_PERIOD", 0.3)
    with WebhookServer() as server:
        hook = webhook.Webhook(server.url)
        for rank in range(4):
            hook.handle(schema.to_record(straggler(rank)))
        wait_until(lambda: any("rank 3" in each for each in server.texts))
    untold = re.findall(r"Not posted: (\d) earlier straggler", "".join(server.texts))
    assert len(server.texts) + sum(map(int, untold)) == 4


def test_the_limit_lets_a_burst_through_and_refills():
    limit = RateLimit()
    assert [limit.take(now) for now in (0, 0, 1, 2, 3, 100)] == [0, 0, 0, 0, 0, 500]
    assert [limit.take(10_000) for _ in range(6)] == [0, 0, 0, 0, 0, 600]


@pytest.mark.parametrize(
    ("answers", "tries", "problem"),
    [([429, 503], 3, None), ([429] * 9, 5, "status 429"), ([404], 1, "status 404"), ([302], 1, "status 302")],
)
def test_only_a_busy_server_is_asked_again_and_a_failure_is_said_without_the_url(said, answers, tries, problem):
    with WebhookServer(*answers) as server:
        tell(server.url, END)
    assert (len(server.asked), len(server.texts)) == (tries, 0 if problem else 1)
    assert said == [f"cannot post to the webhook of --ft-notify: it answers with {problem}."] * bool(problem)


def test_a_dead_server_is_reported_once(said, monkeypatch):
    monkeypatch.setattr(webhook, "_TRIES", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        tell(f"http://127.0.0.1:{closed.getsockname()[1]}/{TOKEN}", straggler(), END)
    assert said == ["cannot post to the webhook of --ft-notify: it cannot be reached (ConnectionRefusedError)."]


@pytest.mark.parametrize(
    "url", ["hooks/{}", "file:///{}", "https:///{}", "http://a:{}/", "http://a/{} b", "http://[{}", "http://a:{}@b/"]
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(BadInput, match="--ft-notify: it") as refusal:
        job_spec(["--ft-notify", url.format(TOKEN), __file__], {})
    assert TOKEN not in str(refusal.value)


def test_one_node_speaks_of_a_death_and_one_that_outlives_the_store_of_its_loss():
    nodes = [NodeDesc(name, name, 1, hosts_store=name == "a") for name in "abc"]
    job = JobState(CreateJob(JobTerms(1, "", 1, 3), nodes[0]), 1)
    assert speaker(job, nodes[0]) == Speaker(True, True)
    job.apply(AdmitNodes(nodes[1:], 2, []))
    assert [speaker(job, each) for each in nodes] == [Speaker(True, False), Speaker(False, True), Speaker(False, False)]
    job.apply(LeaveJob("b", 15))
    assert [speaker(job, each) for each in nodes[1:]] == [Speaker(False, False), Speaker(False, True)]
