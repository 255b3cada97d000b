"""A stand-in for wandb's server, on this machine. wandb's real client talks to it, and it keeps what it is sent."""

import gzip
import json
import os
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import wandb

KEY, ENTITY = "0" * 40, "lab"
PROJECT = {"id": "p", "name": "uad_lightning", "entity": {"id": "e", "name": ENTITY}}


class Server(ThreadingHTTPServer):
    """`runs` and `views` hold the fields that were set, and `history` each run's rows by their line number.

    It refuses the operations and runs named in `refused`, and gives an agent the `sweep` file and its `trials`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.history, self.views = defaultdict(dict), defaultdict(dict), {}
        self.files, self.received, self.refused = {}, [], set()
        self.sweep, self.trials = "", []

    def rows(self, run):
        return [row for _, row in sorted(self.history[run].items())]

    def graphql(self, operation, variables):
        if operation in ("Viewer", "GetDefaultEntity"):
            viewer = {"id": "u", "entity": ENTITY, "username": "ada", "flags": "{}", "teams": {"edges": []}}
            return {"viewer": viewer}
        if operation == "UpsertBucket":
            name = variables.get("name") or variables["id"]
            self.runs[name].update({key: value for key, value in variables.items() if value is not None})
            project = PROJECT | {"name": self.runs[name]["project"]}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if operation == "RunResumeStatus":
            return {"model": PROJECT | {"bucket": self._resumed(variables["name"])}}
        if operation == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/put/{variables['run']}/{n}"} for n in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "View":
            view = self.views.get(variables["viewName"])
            return {"project": {"allViews": {"edges": [{"node": view}] if view else []}}}
        if operation == "UpsertView2":
            self.views[variables["name"]] = variables | {"id": variables["name"], "updatedAt": None}
            return {"upsertView": {"view": self.views[variables["name"]]}}
        if operation == "SweepWithRuns":
            return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if operation == "Heartbeat":
            orders = [self.trials.pop(0)] if self.trials and variables["runState"] == "{}" else []
            return {"agentHeartbeat": {"commands": json.dumps(orders)}}
        return {}

    def _resumed(self, name):
        if name not in self.runs:
            return None
        rows = self.rows(name)
        return {
            "id": name,
            "name": name,
            "config": self.runs[name]["config"],
            "summaryMetrics": "{}",
            "historyLineCount": len(rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.files[self.path.removeprefix("/put/")] = self._body()
        self._answer({})

    def do_POST(self):
        sent = json.loads(self._body())
        if self.path.endswith("/file_stream"):
            chunk = sent.get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
            lines = enumerate(map(json.loads, chunk["content"]), chunk["offset"])
            self.server.history[self.path.split("/")[-2]].update(lines)
            return self._answer({})
        operation = re.search(r"(?:query|mutation) (\w+)", sent["query"])[1]
        variables = sent.get("variables") or {}
        if {operation, variables.get("name")} & self.server.refused:
            return self._answer({"errors": [{"message": "permission denied"}]}, 403)
        return self._answer({"data": self.server.graphql(operation, variables)})

    def log_message(self, *_):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        return self.server.received[-1]

    def _answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serving(home, monkeypatch):
    """A server. Meanwhile wandb knows no other, and none of the user's own keys or settings."""
    with Server() as server, monkeypatch.context() as patch:
        wandb.teardown()  # It reads the environment once.
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        own = {f"WANDB_{name}_DIR": home / name.lower() for name in ("CONFIG", "CACHE", "DATA")}
        own |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false"}
        for name, value in (own | {"NETRC": home / "netrc", "NO_PROXY": "127.0.0.1"}).items():
            patch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            wandb.teardown()
            server.shutdown()
