"""Posts a sentence to a Slack-style webhook for a fault, a rollback, a stall, a straggler and the job's end.

Whoever has the URL can post, and some services keep the secret in the host's name. So no message quotes any of it,
nor the text of an error, which might.
"""

import html
import http.client
import json
import re
import threading
import time
import urllib.error
import urllib.request

from ft_supervisor.events import console, reader, schema
from ft_supervisor.policy.notifications import RateLimit, Speaker
from ft_supervisor.text import count, printable

_HEADERS = {"Content-Type": "application/json", "User-Agent": "ft-supervisor"}  # some services turn urllib's away
_POSTED = {"fault": "fault", "rolled_back": "rollback", "stall": "stall", "straggler": "straggler"}  # by event
_TIMEOUT = 10.0
_TRIES = 5
_LONGEST_PAUSE = 60.0
_WAIT_FOR_EARLIER = 1.0  # keeps the posts in order, unless the server is slow
_MAX_LENGTH = 1500  # Discord takes 2,000 characters
_MENTION = re.compile(r"@(?=channel|here|everyone|all)", re.IGNORECASE)  # Mattermost and Discord need no brackets


class Webhook:
    def __init__(self, url: str) -> None:
        self.speaker = Speaker()
        self._url, self._has_warned = url, False
        self._lock = threading.RLock()
        self._limits: dict[str, RateLimit] = {}  # by kind, so that no number of faults keeps a stall back
        self._held: dict[str, tuple[str, int]] = {}  # by kind: the latest text that is kept back, and how many are
        self._posts: list[threading.Thread] = []

    def handle(self, record: schema.Record) -> None:
        if (kind := _POSTED.get(str(record["kind"]))) and not record.get("is_echo"):
            event = reader.upgrade(record)
            self._hold(kind, f"run {event.run}: {console.describe(event)[1]}")
        elif record["kind"] == "job_ended":
            end = reader.upgrade(record)
            assert isinstance(end, schema.JobEnded)
            if end.closes_job or (end.exit_code and self.speaker.of_other_ends):
                where = f" on node {end.node}" * (not end.closes_job)
                self._post_last(f"run {end.run} has ended{where}, with exit code {end.exit_code}: {end.summary}")

    def handle_death(self, end: schema.JobEnded) -> None:
        if self.speaker.of_death:
            self._post_last(f"run {end.run}: {end.summary}")

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for post in self._posts:
            post.join(max(deadline - time.monotonic(), 0.0))
        if any(each.is_alive() for each in self._posts):
            self._warn(f"a post had not got through after {timeout:g} s")

    def _post_last(self, text: str) -> None:
        with self._lock:
            held, self._held = ", ".join(count(number, kind) for kind, (_, number) in self._held.items()), {}
            self._post(text, f" Not posted: {held}." * bool(held))

    def _hold(self, kind: str, text: str) -> None:
        with self._lock:
            _, number = self._held.get(kind, ("", 0))
            self._held[kind] = text, number + 1
            if number:
                return  # a timer is running
            if delay := self._limits.setdefault(kind, RateLimit()).take(time.monotonic()):
                timer = threading.Timer(delay, self._release, [kind])
                timer.daemon = True
                timer.start()
            else:
                self._release(kind)

    def _release(self, kind: str) -> None:
        with self._lock:
            if kind in self._held:
                text, number = self._held.pop(kind)
                self._post(text, f" Not posted: {count(number - 1, f'earlier {kind}')}." * (number > 1))

    def _post(self, text: str, addition: str) -> None:
        """Each post has a thread, so that one which the server leaves unanswered keeps no later one back."""
        earlier = [each for each in self._posts if each.is_alive()]
        post = threading.Thread(target=self._deliver, args=(_body(text, addition), earlier[-1:]), daemon=True)
        post.start()
        self._posts = [*earlier, post]

    def _deliver(self, body: bytes, earlier: list[threading.Thread]) -> None:
        for post in earlier:
            post.join(_WAIT_FOR_EARLIER)
        for tries in range(1, _TRIES + 1):
            pause: float | None = 2.0 ** (tries - 1)
            try:
                request = urllib.request.Request(self._url, body, _HEADERS)
                urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()
                return
            except urllib.error.HTTPError as error:
                problem, asked = f"it answers with status {error.code}", error.headers.get("Retry-After", "")
                error.close()
                if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
                    pause = min(float(asked), _LONGEST_PAUSE)
                pause = pause if error.code == 429 or error.code >= 500 else None
            except urllib.error.URLError as error:
                problem = f"it cannot be reached ({type(error.reason).__name__})"
            except (OSError, ValueError, http.client.HTTPException) as error:  # it may have the post already
                problem, pause = f"it gives no answer ({type(error).__name__})", None
            if pause is None or tries == _TRIES:
                self._warn(problem)
                return
            time.sleep(pause)

    def _warn(self, problem: str) -> None:
        with self._lock:
            is_first, self._has_warned = not self._has_warned, True
        if is_first:
            console.say(f"cannot post to the webhook of --ft-notify: {problem}.")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """urllib would follow with a GET that has no text, and take the answer to that for a success."""


def _body(text: str, addition: str) -> bytes:
    line = " ".join(printable(text).split())
    line = line[:_MAX_LENGTH] + "…" * (len(line) > _MAX_LENGTH) + addition
    return json.dumps({"text": _MENTION.sub("@\u200b", html.escape(line, quote=False)), "mrkdwn": False}).encode()
