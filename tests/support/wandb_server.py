"""A stand-in for wandb's server, on loopback: as much of GraphQL, the file stream and uploads as the real client needs.

As on the real one, a line of a run's history goes to the offset that the client names, and replaces what was there.
"""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

HISTORY, SUMMARY, EVENTS, OUTPUT = "wandb-history.jsonl", "wandb-summary.json", "wandb-events.jsonl", "output.log"


@dataclass
class StoredRun:
    id: str
    config: str = "{}"
    sweep: str | None = None
    lines: dict = field(default_factory=lambda: {name: {} for name in (HISTORY, SUMMARY, EVENTS, OUTPUT)})
    files: set = field(default_factory=set)
    overwritten: int = 0  # rows of the history
    rewinds: int = 0
    exit_code: int | None = None
    is_stopped: bool = False

    @property
    def rows(self):
        return [json.loads(line) for _, line in sorted(self.lines[HISTORY].items())]

    def values(self, key):
        return [row[key] for row in self.rows if key in row]

    def count(self, name):
        return max(self.lines[name], default=-1) + 1

    def lines_up_to(self, step):
        return {at: line for at, line in self.lines[HISTORY].items() if json.loads(line)["_step"] <= step}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "a" * 40}
        self.variables |= {"WANDB_ERROR_REPORTING": "false", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        self.runs, self.deleted, self.lock = {}, set(), threading.Lock()
        self.sweep_config, self.trials = {}, []  # a trial is a run's id with its parameters
        self.can_rewind, self.stops_new_runs = True, False
        self.takes_rows = True  # or else requests to the file stream get no answer
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed in the middle of requests."""

    @property
    def only_run(self):
        (run,) = self.runs.values()
        return run

    def delete(self, run_id):
        self.deleted.add(self.runs.pop(run_id).id)

    def file_stream(self, run_id, body):
        if not (run := self.runs.get(run_id)):
            return 404, {"error": "run not found"}
        for name, chunk in (body.get("files") or {}).items():
            lines = run.lines.setdefault(name, {})
            for offset, line in enumerate(chunk["content"], 0 if name == SUMMARY else chunk["offset"]):
                run.overwritten += name == HISTORY and offset in lines and _data(lines[offset]) != _data(line)
                lines[offset] = line
        if body.get("complete"):
            run.exit_code = body.get("exitcode", 0)
        return 200, {"exitcode": None, "limits": {}, "stopped": run.is_stopped}

    def graphql(self, query, given):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        run = self.runs.get(next(filter(None, map(given.get, ("name", "id", "runId", "runName", "run"))), None))
        if operation == "UpsertBucket" and given.get("name") in self.deleted:
            text = f"run {given['name']} was previously created and deleted; try a new run id"
            return 409, {"errors": [{"message": text}]}
        if operation == "RewindRun" and not self.can_rewind:
            return 400, {"errors": [{"message": "rewinding is not enabled"}]}
        return 200, {"data": self._answer(operation, given, run)}

    def _answer(self, operation, given, run):
        match operation:
            case "UpsertBucket":
                return {"upsertBucket": {"bucket": self._describe(self._upsert(run, given)), "inserted": not run}}
            case "RunResumeStatus":
                if run:
                    run.is_stopped, run.exit_code = False, None
                return {"model": {"id": "project", "name": "project", "bucket": run and self._describe(run)}}
            case "RewindRun":
                run.lines[HISTORY], run.rewinds = run.lines_up_to(given["metricValue"]), run.rewinds + 1
                run.lines[SUMMARY] = {0: json.dumps((run.rows or [{}])[-1])}
                return {"rewindRun": {"rewoundRun": self._describe(run)}}
            case "RunStoppedStatus":
                return {"project": {"run": {"stopped": bool(run and run.is_stopped)}}}
            case "CreateRunFiles":
                urls = [{"name": name, "uploadUrl": f"{self.url}/upload/{run.id}/{name}"} for name in given["files"]]
                return {"createRunFiles": {"runID": run.id, "uploadHeaders": [], "files": urls}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat" | "AgentHeartbeat":
                return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(self._next_trial(given))}}
            case "SweepWithRuns":
                sweep = {"id": "sweep", "name": "sweep", "config": json.dumps(self.sweep_config), "runs": {"edges": []}}
                return {"project": {"sweep": sweep}}
        viewer = {"id": "user", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def _next_trial(self, given):
        if not self.trials or json.loads(given.get("runState") or "{}"):
            return []
        run_id, parameters = self.trials.pop(0)
        self.runs[run_id] = StoredRun(run_id)
        arguments = {key: {"value": value} for key, value in parameters.items()}
        return [{"type": "run", "run_id": run_id, "program": self.sweep_config["program"], "args": arguments}]

    def _upsert(self, run, given):
        is_new = run is None
        run = run or self.runs.setdefault(given["name"], StoredRun(given["name"], is_stopped=self.stops_new_runs))
        run.config, run.sweep = given.get("config") or run.config, given.get("sweep") or run.sweep
        if is_new and (point := json.loads(run.config).get("_wandb", {}).get("value", {}).get("branch_point")):
            run.lines[HISTORY] = self.runs[point["run_id"]].lines_up_to(point["step"])
        return run

    def _describe(self, run):
        return {
            "id": run.id,
            "name": run.id,
            "displayName": run.id,
            "project": {"id": "project", "name": "project", "entity": {"id": "team", "name": "team"}},
            "config": run.config,
            "sweepName": run.sweep,
            "wandbConfig": json.dumps(json.loads(run.config).get("_wandb", {}).get("value", {})),
            "summaryMetrics": run.lines[SUMMARY].get(0, "{}"),
            "historyLineCount": run.count(HISTORY),
            "eventsLineCount": run.count(EVENTS),
            "logLineCount": run.count(OUTPUT),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsTail": "[]",
            "tags": [],
        }


def _data(line):
    return {key: value for key, value in json.loads(line).items() if key != "_runtime"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server, parts = self._body(), self.server, unquote(self.path).split("/")
        if parts[-1] == "file_stream" and not server.takes_rows:
            self.rfile.read()  # until the client is gone
            return
        with server.lock:
            if parts[-1] == "file_stream":
                self._reply(*server.file_stream(parts[-2], json.loads(body)))
            elif parts[-1] == "graphql":
                self._reply(*server.graphql((request := json.loads(body))["query"], request.get("variables") or {}))
            else:
                self._reply(404, {})

    def do_PUT(self):
        self._body()
        _, _, run_id, name = unquote(self.path).split("/", 3)
        self.server.runs[run_id].files.add(name)
        self._reply(200, {})

    def log_message(self, *_):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _reply(self, status, answer):
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
