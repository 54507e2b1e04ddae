"""A stand-in for the Hugging Face hub on the loopback interface, which serves folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by repository and revision: the commit and its folder
        self.sent = 0  # bytes of files
        self.status = self.file_status = None  # an error with which to answer everything, or requests for files

    def publish(self, name, folder, revision="main"):
        commit = _digest(str(folder).encode())
        self.commits[name, revision] = self.commits[name, commit] = commit, folder
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        status, headers, body = self.answer(urlparse(self.path).path)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body) * ("ETag" in headers)
            self.wfile.write(body)

    def answer(self, path):
        parts = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        name, action, revision, rest = (unquote(each or "") for each in parts.groups()) if parts else [""] * 4
        if status := self.server.status or (action == "resolve" and self.server.file_status):
            return status, {}, b""
        if (name, revision or "main") not in self.server.commits:
            return 404, {"X-Error-Code": "RevisionNotFound" if revision else "RepoNotFound"}, b""
        commit, folder = self.server.commits[name, revision or "main"]
        files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
        headers = {"X-Repo-Commit": commit}
        if rest and rest not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if action == "tree":
            listed = [
                {"type": "file", "path": key, "size": each.stat().st_size, "oid": _digest(each.read_bytes())}
                for key, each in files.items()
            ]
            return 200, headers, json.dumps(listed).encode()
        if action != "resolve":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            return 200, headers, json.dumps(info).encode()
        data = files[rest].read_bytes()
        headers["ETag"] = f'"{_digest(data)}"'
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, headers, data
        start, part = int(asked[1]), data[int(asked[1]) : int(asked[2]) + 1]
        return 206, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}, part


@contextmanager
def serving(patch, cache):
    """A hub to which huggingface_hub sends all its requests, with no token and an empty cache."""
    from huggingface_hub import constants, hf_api

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(hf_api.api, "endpoint", hub.url)
        for key, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, key, value)
        try:
            yield hub
        finally:
            hub.shutdown()
