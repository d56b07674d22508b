import gzip
import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tercet.formats import read_dataset
from tercet.formats.datasets import download
from tests.backends import missing
from tests.formats.test_idx import assert_is_the_set, write_set

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
REAL_FILES = download.SETS["fashion-mnist"].files
IMAGES = "/mnist/train-images-idx3-ubyte.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if (body := self.server.files.get(self.path)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The only home of a small "mnist"."""
    write_set(tmp_path / "published")
    contents = {path.name: path.read_bytes() for path in sorted((tmp_path / "published").iterdir())}
    files = tuple(download.File(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {f"/mnist/{name}.gz": gzip.compress(data) for name, data in contents.items()}
        server.asked, server.cut, server.url = [], None, f"http://127.0.0.1:{server.server_port}"
        server.folder = tmp_path / "data/mnist"
        monkeypatch.setattr(download, "SETS", {"mnist": download.Published((f"{server.url}/mnist",), files)})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TERCET_DATA_DIR", str(tmp_path / "data"))
        monkeypatch.delenv("TERCET_DATA_MIRROR", raising=False)
        monkeypatch.chdir(tmp_path)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_it_downloads_once(server):
    notes = []
    assert_is_the_set(read_dataset("mnist", report=notes.append))
    assert f"downloading {server.url}{IMAGES}" in notes and str(server.folder) in notes[-1]
    assert_is_the_set(read_dataset("MNIST"))
    assert sorted(server.asked) == sorted(server.files)


def test_the_default_place_is_in_the_cache(server, tmp_path, monkeypatch):
    monkeypatch.delenv("TERCET_DATA_DIR")
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path / "cache"))
    read_dataset("mnist")
    assert len(list((tmp_path / "cache/data/mnist").iterdir())) == 4


def test_a_damaged_copy_is_fetched_again(server):
    read_dataset("mnist")
    path = server.folder / "train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert_is_the_set(read_dataset("mnist"))
    assert server.asked[4:] == [IMAGES]


@pytest.mark.parametrize("is_complete", [False, True])
def test_what_a_killed_download_left_is_removed(is_complete, server):
    read_dataset("mnist")
    names = sorted(os.listdir(server.folder))
    (left := server.folder / f".{names[0]}.0123456789abcdef.partial").write_bytes(b"half")
    os.utime(left, (0, 0))
    if not is_complete:
        (server.folder / names[0]).unlink()
    read_dataset("mnist")
    assert sorted(os.listdir(server.folder)) == names


def test_a_path_of_that_name_wins(server, tmp_path):
    write_set(tmp_path / "mnist")
    assert_is_the_set(read_dataset("mnist"))
    assert not server.asked


FAULTS = {
    "absent": (lambda data: None, "404"),
    "truncated": (lambda data: gzip.compress(data)[:-12], "damaged or cut short"),
    "altered": (lambda data: gzip.compress(data[:-1] + b"\0"), "got the SHA-256 checksum"),
    "endless": (lambda data: gzip.compress(data + bytes(1 << 20)), "got more bytes, expected 46"),
    "login page": (lambda data: b"<html>Sign in</html>", "got 20 bytes, expected 46"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_download_is_not_kept(fault, server):
    good = server.files[IMAGES]
    server.files[IMAGES] = FAULTS[fault][0](gzip.decompress(good))
    with pytest.raises(OSError, match=f"{IMAGES}: .*{FAULTS[fault][1]}"):
        read_dataset("mnist")
    assert sorted(path.name[:4] for path in server.folder.iterdir()) == ["t10k", "t10k"]
    server.files[IMAGES] = good
    assert_is_the_set(read_dataset("mnist"))


def test_a_connection_that_drops_leaves_nothing(server):
    server.cut = 20
    with pytest.raises(OSError, match="cut short"):
        read_dataset("mnist")
    assert not list(server.folder.iterdir())


def test_a_home_that_fails_is_passed_over_from_then_on(server):
    download.SETS["mnist"] = download.SETS["mnist"]._replace(homes=(f"{server.url}/gone", f"{server.url}/mnist"))
    assert_is_the_set(read_dataset("mnist"))
    assert [path.split("/")[1] for path in server.asked] == ["gone", *["mnist"] * 4]


def test_a_mirror_replaces_the_homes(server, monkeypatch):
    server.files = {f"/mirror{path}": body for path, body in server.files.items()}
    monkeypatch.setenv("TERCET_DATA_MIRROR", f"{server.url}/mirror/")
    assert_is_the_set(read_dataset("mnist"))
    assert sorted(server.asked) == sorted(server.files)


def test_with_no_connection_it_says_what_to_do(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match=r"(?s)mnist: could not download .*refused.*set TERCET_DATA_MIRROR"):
        read_dataset("mnist")


def test_the_checksums_of_fashion_mnist_are_those_of_the_real_files():
    if not FASHION_MNIST.is_dir():
        missing("fashion-mnist", "install Debian's dataset-fashion-mnist")
    for file in REAL_FILES:
        data = gzip.decompress((FASHION_MNIST / f"{file.name}.gz").read_bytes())
        assert (len(data), hashlib.sha256(data).hexdigest()) == (file.size, file.sha256)
