"""A Slack-style webhook on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "sEcReTtOkEn"


class WebhookServer(ThreadingHTTPServer):
    """It gives the `answers` first, and then 200. One is a status, or None for no answer at all."""

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{TOKEN}"
        self.answers, self.asked, self.texts = list(answers), [], []  # `texts` are those that it has accepted
        self.is_closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["Content-Type"]) == (f"/services/{TOKEN}", "application/json")
        text, server = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"], self.server
        status = server.answers.pop(0) if server.answers else 200
        server.asked.append(text)
        if status is None:
            server.is_closing.wait()
            return
        server.texts += [text] * (status == 200)
        self.send_response(status, self.path)
        self.send_header("Retry-After", "0")
        self.send_header("Location", server.url)
        self.end_headers()

    def log_message(self, *_):
        pass
