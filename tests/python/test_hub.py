"""Downloads, against a mock of the hub and of its storage on loopback."""

import fcntl
import hashlib
import http.server
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
import pellucid as pel
import pytest
from checkpoints import PROGRAM, byte_tokenizer, run_program, small_model

NAME = "someone/model"
COMMIT = "c0ffee" + "0" * 34
LARGE = 10_000


@dataclass
class Request:
    at_hub: bool
    method: str
    file: str
    token: str | None
    range: str | None


@dataclass
class Hub:
    """Files of more than LARGE bytes come from storage on another host. A fault applies to one request."""

    cache: Path
    files: dict[str, bytes]
    storage_url: str = ""
    refusal: tuple[int, dict[str, str]] | None = None
    head_faults: list[int] = field(default_factory=list)
    body_faults: list[str] = field(default_factory=list)
    etag: str | None = None
    requests: list[Request] = field(default_factory=list)
    stalled: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def downloads(self, file: str) -> list[str | None]:
        return [request.range for request in self.requests if not request.at_hub and request.file == file]

    def cached(self, file: str) -> bytes:
        path = huggingface_hub.hf_hub_download(NAME, file, cache_dir=self.cache, local_files_only=True)
        return Path(path).read_bytes()


class Handler(http.server.BaseHTTPRequestHandler):
    hub: Hub
    at_hub: bool

    def log_message(self, format: str, *args: object) -> None:
        pass

    def answer(self, status: int, headers: dict[str, str], length: int = 0) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        hub, file = self.hub, self.path.rsplit("/", 1)[1]
        hub.requests.append(
            Request(self.at_hub, self.command, file, self.headers["Authorization"], self.headers["Range"])
        )
        if not self.at_hub:
            return self.send_file(hub.files[file])
        if hub.refusal:
            return self.answer(*hub.refusal)
        if hub.head_faults:
            return self.answer(hub.head_faults.pop(0), {"Retry-After": "0"})
        if self.path.startswith("/old-name/"):
            return self.answer(307, {"Location": self.path.replace("old-name", NAME)})
        if self.path not in (f"/{NAME}/resolve/main/{file}", f"/{NAME}/resolve/{COMMIT}/{file}"):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if file not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = hub.files[file]
        etag = f'"{hub.etag or hashlib.sha256(data).hexdigest()}"'
        if len(data) > LARGE:
            place = {"Location": f"{hub.storage_url}/{file}", "X-Linked-Etag": etag, "X-Linked-Size": str(len(data))}
            return self.answer(302, {**place, "X-Repo-Commit": COMMIT})
        self.answer(200, {"ETag": "W/" + etag, "X-Repo-Commit": COMMIT}, len(data))
        if self.command == "GET":
            self.wfile.write(data)

    def send_file(self, data: bytes) -> None:
        fault = self.hub.body_faults.pop(0) if self.hub.body_faults else None
        if fault == "busy":
            return self.answer(503, {"Retry-After": "0"})
        if fault == "too long":
            data += b"more"
        if self.headers["Range"] and fault != "no ranges":
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            self.answer(206, {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}, len(data) - start)
            data = data[start:]
        else:
            self.answer(200, {}, len(data))
        self.wfile.write(data[:LARGE] if fault in ("cut", "stall") else data)
        if fault == "stall":
            self.hub.stalled.set()
            self.hub.released.wait(60)


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    tokenizer = b" " * 4 * LARGE + byte_tokenizer().to_str().encode()
    state = Hub(tmp_path / "home" / "hub", {"tokenizer.json": tokenizer})
    hosts = {"127.0.0.1": True, "127.0.0.2": False}
    servers = [
        http.server.ThreadingHTTPServer((host, 0), type("Bound", (Handler,), {"hub": state, "at_hub": at_hub}))
        for host, at_hub in hosts.items()
    ]
    hub_url, state.storage_url = (f"http://{host}:{s.server_port}" for host, s in zip(hosts, servers, strict=True))
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub_url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", ",".join(hosts))
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield state
    state.released.set()
    for server in servers:
        server.shutdown()
        server.server_close()


def publish_model(hub: Hub, folder: Path, shard_size: str = "1GB") -> None:
    small_model("llama").save_pretrained(folder, max_shard_size=shard_size)
    hub.files.update({path.name: path.read_bytes() for path in folder.iterdir()})


def start_program() -> subprocess.Popen[bytes]:
    return subprocess.Popen([PROGRAM, "generate", NAME, "--prompt", "a", "--max-tokens", "0"], stdout=subprocess.PIPE)


def test_a_sharded_model_lands_in_the_standard_cache_and_then_needs_no_hub(hub: Hub, tmp_path: Path) -> None:
    publish_model(hub, tmp_path / "source", shard_size="200KB")
    assert "model.safetensors.index.json" in hub.files
    pel.models.load(NAME)
    for file, data in hub.files.items():
        assert hub.cached(file) == data
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert not scan.warnings
    assert [(repo.repo_id, repo.refs["main"].commit_hash) for repo in scan.repos] == [(NAME, COMMIT)]

    hub.requests.clear()
    assert pel.models.load(NAME).tokenizer.size == 257
    assert hub.requests == []


def test_a_cache_that_huggingface_hub_filled_is_used(hub: Hub) -> None:
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json", cache_dir=hub.cache, endpoint=os.environ["HF_ENDPOINT"])
    hub.requests.clear()
    assert pel.Tokenizer.load(NAME).size == 257
    assert hub.requests == []


@pytest.mark.parametrize("source", ["switch", "file"])
def test_the_token_goes_to_the_hub_alone(source: str, hub: Hub, monkeypatch: pytest.MonkeyPatch) -> None:
    if source == "switch":
        monkeypatch.setenv("HF_TOKEN", "made-up")
    else:
        hub.cache.parent.mkdir()
        (hub.cache.parent / "token").write_bytes(b"\xef\xbb\xbfmade-up\r\n")
    pel.Tokenizer.load("old-name")
    assert {(request.at_hub, request.token) for request in hub.requests} == {(True, "Bearer made-up"), (False, None)}


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut", "busy", "cut"], [None, "bytes=10000-", "bytes=10000-", "bytes=20000-"]),
        (["stall"], [None, "bytes=10000-"]),
        (["cut", "no ranges"], [None, "bytes=10000-"]),
    ],
)
def test_a_broken_transfer_resumes(
    faults: list[str], ranges: list[str | None], hub: Hub, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1" if "stall" in faults else "60")
    hub.head_faults, hub.body_faults = [429, 502], faults.copy()
    pel.Tokenizer.load(NAME)
    assert hub.downloads("tokenizer.json") == ranges
    assert hub.cached("tokenizer.json") == hub.files["tokenizer.json"]


@pytest.mark.parametrize(
    ("faults", "message", "resumed"),
    [(["cut"] + ["busy"] * 4, "HTTP 503", "bytes=10000-"), (["too long"], "sent more than", None)],
)
def test_a_failed_download_is_never_taken_for_the_file(
    faults: list[str], message: str, resumed: str | None, hub: Hub
) -> None:
    hub.body_faults = faults.copy()
    with pytest.raises(pel.Error, match=message):
        pel.Tokenizer.load(NAME)
    pel.Tokenizer.load(NAME)
    assert hub.downloads("tokenizer.json")[-1] == resumed
    assert hub.cached("tokenizer.json") == hub.files["tokenizer.json"]


def test_after_a_kill_eight_processes_download_each_file_once(hub: Hub, tmp_path: Path) -> None:
    publish_model(hub, tmp_path / "source")
    hub.body_faults = ["stall"]
    with start_program() as killed:
        assert hub.stalled.wait(60)
        killed.kill()
    hub.requests.clear()
    processes = [start_program() for _ in range(8)]
    assert [(process.communicate(timeout=120)[0], process.returncode) for process in processes] == [(b"\n", 0)] * 8
    for file in ("tokenizer.json", "model.safetensors"):
        assert len(hub.downloads(file)) == 1
        assert hub.cached(file) == hub.files[file]


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {}, "neither a folder nor a model .* set HF_TOKEN"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (404, {}, "neither a folder nor a model"),
        (429, {"Retry-After": "0"}, "too many requests"),
        (200, {}, "names no commit"),
        (307, {"Location": "/again"}, "redirected too often"),
    ],
)
def test_a_refusal_is_explained(status: int, headers: dict[str, str], message: str, hub: Hub) -> None:
    hub.refusal = (status, headers)
    with pytest.raises(pel.Error, match=message):
        pel.models.load(NAME)
    assert not hub.cache.exists()


def test_names_never_become_paths(hub: Hub) -> None:
    for name in ("../model", "a/b/c", "a b", "a?b", "a--b", ""):
        with pytest.raises(pel.Error, match="there is no folder"):
            pel.models.load(name)
    with pytest.raises(ValueError, match="not a branch"):
        pel.models.load(NAME, revision="../main")
    assert hub.requests == []
    hub.etag = "../../outside"
    with pytest.raises(pel.Error, match="names no commit and hash"):
        pel.Tokenizer.load(NAME)
    with pytest.raises(pel.Error, match='has no revision "v2"'):
        pel.models.load(NAME, revision="v2")


def test_offline_mode_opens_no_connection(hub: Hub, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(pel.Error, match="not in the cache, and HF_HUB_OFFLINE"):
        pel.models.load(NAME)
    assert hub.requests == []


def test_no_weights_are_fetched_for_an_unknown_architecture(hub: Hub) -> None:
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(pel.Error, match="unknown architecture"):
        pel.models.load(NAME)
    assert {request.file for request in hub.requests} == {"config.json"}


def test_a_large_download_is_announced_on_standard_error(hub: Hub, tmp_path: Path) -> None:
    publish_model(hub, tmp_path / "source")
    hub.files["tokenizer.json"] += b" " * 5_000_000
    result = run_program("generate", NAME, "--prompt", "a", "--max-tokens", 0)
    assert (result.returncode, result.stdout) == (0, "\n")
    assert result.stderr.startswith("Downloading tokenizer.json (5 MB)\n")


def test_ctrl_c_ends_a_stalled_download_and_the_next_resumes(hub: Hub) -> None:
    hub.body_faults = ["stall"]
    command = [sys.executable, "-c", f"import pellucid; pellucid.Tokenizer.load({NAME!r})"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert hub.stalled.wait(60)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=50)[1]
    assert len(hub.downloads("tokenizer.json")) == 1
    pel.Tokenizer.load(NAME)
    assert hub.downloads("tokenizer.json")[-1] == f"bytes={LARGE}-"


def test_ctrl_c_ends_the_wait_for_another_process_that_downloads(hub: Hub) -> None:
    hub.etag = "abc"
    lock = hub.cache / ".locks" / "models--someone--model" / "abc.lock"
    lock.parent.mkdir(parents=True)
    command = [sys.executable, "-c", f"import pellucid; pellucid.Tokenizer.load({NAME!r})"]
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not (hub.cache / "models--someone--model").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=50)[1]
    assert hub.downloads("tokenizer.json") == []
