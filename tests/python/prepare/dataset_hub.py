"""A hub on loopback with one data set, and as much of the API as `datasets` streams through."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "someone/chats"


class DatasetHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}
        self.paths = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main


def entries(files):
    folders = {path.rpartition("/")[0] for path in files} - {""}
    yield from ({"type": "directory", "path": path, "oid": "0" * 40} for path in folders)
    for path, data in files.items():
        oid = hashlib.sha1(data).hexdigest()
        yield {"type": "file", "path": path, "size": len(data), "oid": oid}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, data, commit):
        headers = {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted:
            return self.reply(200, data, **headers)
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        place = f"bytes {start}-{end}/{len(data)}"
        return self.reply(206, data[start : end + 1], Content_Range=place, **headers)

    def answer(self):
        url = urlsplit(self.path)
        self.server.paths.append(url.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        route = re.fullmatch(
            rf"(?:/api)?/datasets/{NAME}(?:/([\w-]+)/([^/]+)/?(.*))?", unquote(url.path)
        )
        if not route:
            return self.reply(404, X_Error_Code="RepoNotFound")
        verb, revision, path = route.groups()
        commit = self.server.main if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, {"id": NAME, "sha": commit, "siblings": siblings})
        if verb == "paths-info":
            return self.reply(200, [e for e in entries(files) if e["path"] in form["paths"]])
        if verb == "resolve" and path in files:
            return self.send_file(files[path], commit)
        below = [e for e in entries(files) if not path or e["path"].startswith(f"{path}/")]
        if verb == "tree" and below:
            is_deep = "recursive=true" in url.query.lower()
            return self.reply(
                200, [e for e in below if is_deep or e["path"].rpartition("/")[0] == path]
            )
        return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_GET = do_HEAD = do_POST = answer  # noqa: N815
