"""A hub on this machine, with the routes that list and download a repository's files."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|resolve|tree)/([^/]+)/?(.*)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repo, action, revision, name = route.groups() if route else ("",) * 4
        revisions = self.server.repos.get(repo, {})
        commits = {hashlib.sha1(branch.encode()).hexdigest(): branch for branch in revisions}
        branch = commits.get(revision, revision)
        headers = {"X-Repo-Commit": hashlib.sha1(branch.encode()).hexdigest()}
        files = revisions.get(branch)
        body = b""
        if files is None:
            headers = {"X-Error-Code": "RevisionNotFound" if revisions else "RepoNotFound"}
        elif action == "revision":
            siblings = [{"rfilename": path, "size": len(files[path])} for path in files]
            info = {"id": repo, "sha": headers["X-Repo-Commit"], "siblings": siblings}
            body = json.dumps(info).encode()
        elif action == "tree" and not name:
            listing = [
                {
                    "type": "file",
                    "path": path,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for path, data in files.items()
            ]
            body = json.dumps(listing).encode()
        elif name in files:
            body = files[name]
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        else:
            headers["X-Error-Code"] = "EntryNotFound"
        self.send_response(404 if "X-Error-Code" in headers else 200)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve(repos, cache, monkeypatch):
    """Takes each file's bytes by repository, revision and path. Yields the paths asked for.

    The hub's client is pointed at this hub, and at the folder `cache`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos = repos
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # which keeps its endpoint
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield server.requests
        finally:
            server.shutdown()
