"""Serves a folder as the hub's org/model on loopback, each answer 50 ms late: FOLDER. Prints its port."""

import hashlib
import json
import re
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DELAY, COMMIT = 0.05, "c" * 40


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def start(self, status: int, **headers: object) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self) -> None:
        time.sleep(DELAY)
        files = {path.name: path for path in Path(sys.argv[1]).iterdir()}
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": path.stat().st_size} for name, path in files.items()]
            body = json.dumps({"sha": COMMIT, "siblings": siblings}).encode()
            self.start(200, Content_Length=len(body))
            self.wfile.write(body)
            return
        path = files[self.path.partition("?")[0].rpartition("/")[2]]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        first, stop = (int(span[1]), int(span[2]) + 1) if span else (0, path.stat().st_size)
        tag = hashlib.sha1(path.name.encode()).hexdigest()
        self.start(206 if span else 200, Content_Length=stop - first, ETag=tag, X_Repo_Commit=COMMIT)
        with open(path, "rb") as stream, suppress(ConnectionError):
            if self.command == "GET":
                self.connection.sendfile(stream, first, stop - first)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
