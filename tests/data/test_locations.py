import http.server
import socket
import threading

import pytest

from fedtd_fast.config import Config
from fedtd_fast.data import locations
from fedtd_fast.errors import InputError


@pytest.fixture
def server():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", {"/short": 100, "/huge": 2**40}.get(self.path, 4))
            self.end_headers()
            self.wfile.write(b"data")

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
    ("name", "cause"), [("absent", "404"), ("short", "4 of 100 bytes"), ("huge", "past the limit")]
)
def test_a_failed_download_leaves_nothing(server, tmp_path, private_cache, name, cause):
    with pytest.raises(InputError, match=cause):
        locations.fetch(Config(data_root=str(tmp_path)), "Set", name, server[0])
    assert not list((private_cache / "datasets/Set").iterdir())


def test_offline_the_error_says_where_to_put_the_file(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"Set.file does not exist.*--data-root"):
            locations.fetch(Config(data_root=str(tmp_path)), "Set", "file", f"http://127.0.0.1:{deaf.getsockname()[1]}")
