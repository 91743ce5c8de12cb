"""A mock of the W&B server's GraphQL and file-stream endpoints, on loopback."""

import gzip
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "1", "name": "project", "entity": {"id": "1", "name": "entity"}}


class WandbServer(ThreadingHTTPServer):
    """Records what clients send. Tests set `on_heartbeat` and `is_run_stopped`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.on_heartbeat = None  # maps the agent's running run ids to a list of commands
        self.is_run_stopped = False
        self.sweep_config = None
        self.run_config = {}
        self.history = []
        self.exit_codes = {}  # by run id

    def create_environment(self, home_directory):
        """Return an environment in which wandb contacts only this server."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("WANDB_") and not name.lower().endswith("_proxy")
        }
        return inherited | {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_CONFIG_DIR": str(home_directory),
            "WANDB_DATA_DIR": str(home_directory),
            "NETRC": str(home_directory / "netrc"),
        }

    def execute_graphql(self, query, variables):
        """Return the `data` of the response, chosen by the name of the operation."""
        match re.search(r"(?:query|mutation)\s+(\w*)", query)[1]:
            case "UpsertSweep":
                self.sweep_config = variables["config"]
                return {"upsertSweep": {"sweep": {"name": "sweep", "project": PROJECT}}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": self.sweep_config, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                commands = self.on_heartbeat(list(json.loads(variables["runState"])))
                return {"agentHeartbeat": {"commands": json.dumps(commands)}}
            case "UpsertBucket":
                self.run_config |= json.loads(variables.get("config") or "{}")
                bucket = {"id": "1", "name": variables["name"], "project": PROJECT}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "CreateRunFiles":
                url = f"http://127.0.0.1:{self.server_port}/upload"
                files = [{"name": name, "uploadUrl": url} for name in variables["files"]]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "RunStoppedStatus":
                return {"project": {"run": {"stopped": self.is_run_stopped}}}
            case "RunResumeStatus":
                return {"model": PROJECT | {"bucket": None}}
        viewer = {"id": "1", "entity": "entity", "username": "user", "teams": {"edges": []}}
        return {"viewer": viewer | {"flags": "{}"}}

    def record_file_stream(self, run_id, request):
        """Store the history rows and any exit code in `request`, and return the response."""
        lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.history += map(json.loads, lines)
        if request.get("complete"):
            self.exit_codes[run_id] = request["exitcode"]
        return {"stopped": self.is_run_stopped}


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        response = {}
        if self.path == "/graphql":
            request = json.loads(body)
            data = self.server.execute_graphql(request["query"], request.get("variables"))
            response = {"data": data}
        elif self.path.endswith("/file_stream"):
            response = self.server.record_file_stream(self.path.split("/")[-2], json.loads(body))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *arguments):
        pass


@contextmanager
def start_server():
    """Yield a `WandbServer` that runs in a background thread."""
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
