"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import narrowcast as nc

from support import file_bytes, narrowcast, save_llama

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path):
    files = file_bytes(save_llama(tmp_path / "model")) | {"tokenizer.json": b"{}", "onnx/model.onnx": b"copy"}
    sent = dict.fromkeys(files, 0)

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_GET(self):
            if "org/missing" in self.path:
                return self.answer(404, X_Error_Code="RepoNotFound")
            if self.path.startswith("/api/"):
                siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
                return self.answer(200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode())
            if "org/gated" in self.path:
                return self.answer(403, X_Error_Code="GatedRepo")
            name = self.path.split("/", 5)[5]
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            body = files[name][int(span[1]) : int(span[2]) + 1] if span else files[name]
            sent[name] += len(body) if self.command == "GET" else 0
            return self.answer(
                206 if span else 200, body, ETag=hashlib.sha1(files[name]).hexdigest(), X_Repo_Commit=COMMIT
            )

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def run(*arguments, port=None):
        endpoint = f"http://127.0.0.1:{port or server.server_port}"
        return narrowcast(
            *arguments,
            HF_ENDPOINT=endpoint,
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="0",
            HF_TOKEN="",
            NO_PROXY="127.0.0.1",
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run.sent, run.files = sent, files
        yield run
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound, so that nothing else can be there, and not listening
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_only_what_is_needed_is_fetched(hub, tmp_path, closed_port):
    quantize = ("quantize", "org/model", tmp_path / "out", "--format", "fp8")
    assert "llama" in hub("inspect", "org/model").stdout
    assert "Would write" in hub(*quantize, "--dry-run").stdout
    assert hub.sent["model.safetensors"] < 5000 and hub.sent["tokenizer.json"] == 0

    assert "onnx/model.onnx: another copy" in hub(*quantize).stdout
    assert hub.sent["onnx/model.onnx"] == 0 and (tmp_path / "out/tokenizer.json").read_text() == "{}"
    offline = hub("inspect", "org/model", port=closed_port)
    assert "llama" in offline.stdout and "from the cache" in offline.stderr


def test_a_repository_of_several_gguf_models_is_refused_before_any_download(hub, tmp_path):
    source = save_llama(tmp_path / "wide", inner=2048)
    hub.files.clear()
    for format in ("q8_0", "q4_0"):
        nc.quantize_checkpoint(source, tmp_path / f"{format}.gguf", format)
        hub.files[f"{format}.gguf"], hub.sent[f"{format}.gguf"] = (tmp_path / f"{format}.gguf").read_bytes(), 0
    done = hub("diff", "org/model", source)
    assert done.returncode == 2 and "duplicate" in done.stderr
    assert not list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize(("name", "advice"), [("gated", "Accept its terms"), ("missing", "Check the spelling")])
def test_repositories_that_cannot_be_read(hub, name, advice):
    done = hub("inspect", f"org/{name}")
    assert done.returncode == 2 and f"org/{name}" in done.stderr and advice in done.stderr


def test_no_network(hub, closed_port):
    done = hub("inspect", "org/model", port=closed_port)
    assert done.returncode == 2 and "Check the network" in done.stderr
