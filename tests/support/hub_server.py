"""As much of the Hub's HTTP interface as a push and a download use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_a_test_token"
USER = "tester"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(f"{id(self)} {self.commits}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        path = unquote(urlsplit(self.path).path.replace("refs%2Fpr%2F", "pr-"))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self.reply({})
        if not is_known and (self.command in ("POST", "PUT") or "whoami" in path):
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": USER})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?[^/]*/?(.*)", path)
        name, action, file = found.groups() if found else (None, None, None)
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not is_known):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        return getattr(self, f"on_{action or 'revision'}")(name, repository, file, body)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self, request):
        name = f"{request.get('organization') or USER}/{request['name']}"
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(bool(private)))
        self.reply({"url": f"{self.server.address}/{name}"})

    def on_settings(self, name, repository, file, body):
        request = json.loads(body)
        repository.private = bool(request.get("private") or request.get("visibility") == "private")
        self.reply({})

    def on_branch(self, name, repository, file, body):
        is_pull_request = "refs%2Fpr" in self.path
        self.reply(
            {"error": "Invalid reference for a branch"} if is_pull_request else {},
            400 if is_pull_request else 200,
        )

    def on_preupload(self, name, repository, file, body):
        mode = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply({"files": [{"path": f["path"]} | mode for f in json.loads(body)["files"]]})

    def on_commit(self, name, repository, file, body):
        if self.server.refuses_commits:
            return self.reply({"error": "Quota exceeded"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        repository.commits += 1
        self.server.last_commit = unquote(self.path)
        address = f"{self.server.address}/{name}/commit/{repository.sha}"
        return self.reply({"commitUrl": address, "commitOid": repository.sha})

    def on_revision(self, name, repository, file, body):
        siblings = [{"rfilename": path} for path in repository.files]
        self.reply({"id": name, "sha": repository.sha, "siblings": siblings})

    def on_tree(self, name, repository, folder, body):
        self.reply(
            [
                {
                    "type": "file",
                    "path": path,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for path, data in repository.files.items()
                if path.startswith(folder)
            ]
        )

    def on_resolve(self, name, repository, file, body):
        if file not in repository.files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=repository.sha)
        data = repository.files[file]
        return self.reply(data, X_Repo_Commit=repository.sha, ETag=hashlib.sha1(data).hexdigest())


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.refuses_commits = {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
