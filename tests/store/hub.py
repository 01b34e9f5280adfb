"""A model hub on the loopback interface, with as much of the protocol as huggingface_hub's client needs."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.gated = set()
        self.requests = []
        self.is_down = False
        self.refusals = {"listing": [], "HEAD": [], "GET": []}  # each answers one request: (status, headers)
        self.corrupt = Counter()  # for each file's name, how many more downloads get wrong bytes
        self.etag = sha256
        self.xet_hashes = {}  # of the files that hf_xet is to fetch, by their names
        self.xet_stores = []  # where it is sent: each answers one request for a token, and the last one all
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, revision="main"):
        """`files` maps names to bytes. Returns the new commit."""
        commit = hashlib.sha1(repr((repo, sorted(files.items()))).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit

    @property
    def downloads(self):
        paths = (_FILE.fullmatch(path) for method, path in self.requests if method == "GET")
        return sorted(match[3] for match in paths if match)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if hub.is_down:
            return None
        if path == "/xet-token":
            store = hub.xet_stores.pop(0) if len(hub.xet_stores) > 1 else hub.xet_stores[0]
            # The client asks again each time, as this token has expired by its own margin of a minute.
            expiry = int(time.time()) + 55
            return self._send(200, X_Xet_Cas_Url=store, X_Xet_Access_Token="t", X_Xet_Token_Expiration=expiry)
        match = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if match is None or match[1] not in hub.revisions:
            return self._send(404, X_Error_Code="RepoNotFound")
        if refusals := hub.refusals["listing" if match.re is _INFO else self.command]:
            status, headers = refusals.pop(0)
            return self._send(status, **headers)
        repo, revision = match[1], match[2] or "main"
        if revision not in hub.revisions[repo]:
            return self._send(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[repo][revision]
        if match.re is _INFO:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, json.dumps(info).encode())
        if repo in hub.gated:
            return self._send(403, X_Error_Code="GatedRepo")
        return self._send_file(match[3], files[match[3]], commit)

    do_HEAD = do_GET

    def _send_file(self, name, content, commit):
        etag = self.server.etag(content)
        if self.command == "GET" and self.server.corrupt[name] > 0:
            self.server.corrupt[name] -= 1
            content = bytes(len(content))
        xet = {}
        if xet_hash := self.server.xet_hashes.get(name):
            xet = {"X_Xet_Hash": xet_hash, "X_Xet_Refresh_Route": f"{self.server.url}/xet-token"}
        self._send(200, content, X_Repo_Commit=commit, ETag=f'"{etag}"', **xet)

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client has cancelled
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass
