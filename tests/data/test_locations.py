import hashlib
import http.server
import socket
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import download, locations

REPLIES = {
    "/empty": b"Content-Length: 0\r\n\r\n",
    "/page": b"\r\n<!DOCTYPE html><p>Please sign in.",
    "/chunks": b"Transfer-Encoding: chunked\r\n\r\n" + b"4\r\ndata\r\n" * 100 + b"0\r\n\r\n",
}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda _: None))


@pytest.fixture
def server():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if reply := REPLIES.get(self.path):
                return self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + reply)
            time.sleep(0.2 * (self.path == "/slow"))
            busy = self.path == "/busy" and len(requests) < 3
            ours = self.headers["User-Agent"].startswith("fedtd-fast/")
            self.send_response(404 if self.path == "/absent" else 503 if busy else 200 if ours else 403)
            if self.path != "/endless":
                self.send_header("Content-Length", {"/short": 100, "/huge": 2**40}.get(self.path, 4))
            self.end_headers()
            self.wfile.write(b"data" * (2**15 + 1 if self.path == "/endless" else 1))

        def log_message(self, *_): ...

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


def test_a_file_is_downloaded_once_and_the_root_is_not_written(server, tmp_path, private_cache):
    url, requests = server
    for _ in range(2):
        path = locations.fetch(Config(data_root=str(tmp_path)), "Set/raw", "file", url)
    assert (path, path.read_bytes()) == (private_cache / "datasets/Set/raw/file", b"data")
    assert requests == ["/file"]
    assert not list(tmp_path.iterdir())


def test_the_root_comes_before_a_download(server, tmp_path, monkeypatch):
    (tmp_path / "Set").mkdir()
    (tmp_path / "Set/file").touch()
    monkeypatch.setenv("FEDTD_DATA", str(tmp_path))
    assert locations.fetch(Config(), "Set", "file", server[0]) == tmp_path / "Set/file"
    assert not server[1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "404"),
        ("short", "4 bytes read"),
        ("empty", "reply is empty"),
        ("page", "reply is a web page"),
        ("huge", "past the limit"),
        ("endless", "past the limit"),
        ("ind.cora.tx", "SHA256 hash"),
    ],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, private_cache, monkeypatch, name, cause):
    monkeypatch.setattr(formats, "MAX_BYTES", 2**17)
    with pytest.raises(InputError, match=cause):
        locations.fetch(Config(data_root=str(tmp_path)), "Set", name, server[0])
    assert not list((private_cache / "datasets/Set").iterdir())


def test_offline_the_error_says_where_to_put_the_file(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"Set.file does not exist.*--data-root"):
            locations.fetch(Config(data_root=str(tmp_path)), "Set", "file", f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_a_busy_server_is_asked_again(server):
    assert locations.fetch(Config(), "Set", "busy", server[0]).read_bytes() == b"data"
    assert len(server[1]) == 3


@pytest.mark.parametrize("damaged", [b"", b"da", b"da\0\0", b"dbta"])
def test_a_damaged_download_is_fetched_again(server, caplog, damaged):
    locations.fetch(Config(), "Set", "file", server[0]).write_bytes(damaged)
    with locations.offline(), pytest.raises(InputError, match="file is damaged"):
        locations.fetch(Config(), "Set", "file", server[0])
    assert locations.fetch(Config(), "Set", "file", server[0]).read_bytes() == b"data"
    assert len(server[1]) == 2 and "is damaged" in caplog.text


def test_small_chunks_count_for_what_they_hold(server, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 400)
    assert locations.fetch(Config(), "Set", "chunks", server[0]).read_bytes() == b"data" * 100


def test_two_workers_download_a_file_once(server):
    with ThreadPoolExecutor() as workers:
        paths = list(workers.map(lambda _: locations.fetch(Config(), "Set", "slow", server[0]), range(2)))
    assert [path.read_bytes() for path in paths] == [b"data"] * 2 and server[1] == ["/slow"]


def test_a_download_that_cannot_be_read_is_fetched_again(server, build, monkeypatch):
    monkeypatch.setattr("fedtd_fast.importers.named.arxiv.URL", server[0])
    for _ in range(2):
        with pytest.raises(InputError, match=r"arxiv.zip: it is truncated.* the next run fetches it again"):
            build("ogbn-arxiv")
    assert server[1] == ["/arxiv.zip"] * 2


def test_a_download_that_has_been_read_outlasts_a_later_failure(server):
    with locations.being_read():
        path = locations.fetch(Config(), "Set", "file", server[0])
    with pytest.raises(InputError), locations.being_read():
        raise formats.unreadable(locations.fetch(Config(), "Set", "file", server[0]), "there is too little memory.")
    assert path.read_bytes() == b"data" and len(server[1]) == 1


def test_the_known_checksums_are_those_of_the_published_files(data_root):
    for checksum, name in map(str.split, download.KNOWN.read_text().splitlines()):
        (path,) = data_root.glob(f"*/raw/{name}")
        assert hashlib.sha256(path.read_bytes()).hexdigest() == checksum
