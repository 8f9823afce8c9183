"""A stand-in for the hub, on loopback."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub.constants as settings
import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import _http

from narrowcast.io.remote import retrying

from support import file_bytes, save_llama

QUIET = {"HUB_DISABLE_TELEMETRY": 1, "HUB_DISABLE_IMPLICIT_TOKEN": 1, "HUB_DISABLE_XET": 1, "HUB_OFFLINE": 0}


def pushed(state, blobs, path, body):
    """The status and the document with which the hub answers each request of an upload."""
    if "/commit/" in path:
        repository = path.removeprefix("/api/models/").partition("/commit/")[0]
        files = state.repositories[repository]
        for line in map(json.loads, body.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
        return 200, {"commitUrl": f"{state.endpoint}/{repository}/commit/{state.commit}", "commitOid": state.commit}
    asked = json.loads(body)
    if path == "/api/repos/create":
        repository = f"{asked['organization']}/{asked['name']}"
        if repository in state.repositories:
            return 409, {"error": "You already created this model repo"}
        state.repositories[repository] = {}
        state.private[repository] = bool(asked.get("private")) or asked.get("visibility") == "private"
        return 200, {"url": f"{state.endpoint}/{repository}"}
    if "/preupload/" in path:
        modes = {own["path"]: "lfs" if own["size"] > 50_000 else "regular" for own in asked["files"]}
        return 200, {
            "files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
        }
    if path.endswith("/objects/batch"):
        for own in asked["objects"]:
            own["actions"] = {"upload": {"href": f"{state.endpoint}/blobs/{own['oid']}"}}
        return 200, {"transfer": "basic", "objects": asked["objects"]}
    assert path == "/api/validate-yaml", path
    return 200, {"errors": [], "warnings": []}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `files` as org/model. `busy` lists the statuses that the next requests of each kind get.

    The next ranges are cut after the numbers of bytes in `drops`. What is pushed goes to `repositories`.
    """
    files = file_bytes(save_llama(tmp_path / "model", inner=2048)) | {"tokenizer.json": b"{}", "onnx/model.onnx": b"x"}
    state = SimpleNamespace(files=files, sent=Counter(), commit="c" * 40, busy={}, waits=[], cache=tmp_path / "cache")
    state.drops, state.ranges, state.repositories, state.private, blobs = [], [], {}, {}, {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            if status == 206 and len(body) > 50_000 and state.drops:
                body = body[: state.drops.pop()]
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if state.busy.get("POST"):
                return self.answer(state.busy["POST"].pop(), b"{}")
            if self.command == "PUT":
                blobs[self.path.rpartition("/")[2]] = body
                return self.answer(200)
            status, document = pushed(state, blobs, self.path.partition("?")[0], body)
            return self.answer(status, json.dumps(document).encode())

        do_PUT = do_POST

        def do_GET(self):
            path = unquote(self.path.partition("?")[0])
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            kind = "listing" if path.startswith("/api/") else "range" if span else self.command
            if state.busy.get(kind):
                return self.answer(state.busy[kind].pop(), Retry_After=7)
            if "org/missing" in path:
                return self.answer(404, X_Error_Code="RepoNotFound")
            if tree := re.fullmatch("/api/models/(.*)/tree/main", path):
                held = state.repositories[tree[1]].items()
                rows = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in held]
                return self.answer(200, json.dumps(rows).encode())
            if (name := path.removeprefix("/api/models/")) in state.repositories:
                return self.answer(200, json.dumps({"id": name, "private": state.private.get(name, False)}).encode())
            if files := state.repositories.get(path[1:].partition("/resolve/")[0]):
                tag = hashlib.sha1(body := files[path.split("/", 5)[5]]).hexdigest()
                return self.answer(200, body, ETag=tag, X_Repo_Commit=tag)
            if kind == "listing":
                if path.partition("/revision/")[2] not in ("", "main", "v1", "refs/pr/1", "a/b", state.commit[:7]):
                    return self.answer(404, X_Error_Code="RevisionNotFound")
                siblings = [{"rfilename": name, "size": len(data)} for name, data in state.files.items()]
                return self.answer(200, json.dumps({"sha": state.commit, "siblings": siblings}).encode())
            if "org/gated" in path:
                return self.answer(403, X_Error_Code="GatedRepo")
            name = path.split("/", 5)[5]
            body = state.files[name][int(span[1]) : int(span[2]) + 1] if span else state.files[name]
            state.sent[name] += len(body) if self.command == "GET" else 0
            state.ranges += [len(body)] * bool(span)
            tag = hashlib.sha1(state.files[name]).hexdigest()
            return self.answer(206 if span else 200, body, ETag=tag, X_Repo_Commit=state.commit)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": state.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": state.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(state.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(settings, name, value)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
        for module in (_http, file_download, retrying):
            monkeypatch.setattr(module, "time", SimpleNamespace(sleep=state.waits.append))
        for name, value in {"ENDPOINT": state.endpoint, "HOME": tmp_path / "home", **QUIET}.items():  # for children
            monkeypatch.setenv(f"HF_{name}", str(value))
        state.go_offline = lambda: monkeypatch.setattr(settings, "HF_HUB_OFFLINE", True)
        state.downloaded = lambda: sorted(path.name for path in state.cache.glob("*/snapshots/**/*") if path.is_file())
        yield state
        server.shutdown()
