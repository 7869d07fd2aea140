"""Downloads, from a server of our own on the loopback address."""

import gzip
import hashlib
import http.server
import threading

import pytest

from psd import datasets
from psd.datasets import _files
from psd.datasets._files import SOURCES, Source
from tests.datasets.formats import IMAGES, batches, tar, write_mnist

FIRST = f"{IMAGES}.gz"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        _, manner, name = self.path.split("/", 2)
        if manner == "silent":
            self.server.is_closing.wait()
        elif manner == "gone":
            self.send_error(404)
        else:
            content = b"<html>Sign in</html>" if manner == "portal" else self.server.files[name]
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if manner == "cut" else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PSD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(cache, monkeypatch):
    """Every mirror is on it. The first folder of a URL says how it answers."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.is_closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PSD_MIRROR", f"{server.url}/good/")
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.is_closing.set()
        server.shutdown()


@pytest.fixture
def publish(server, monkeypatch):
    def publish(name, files):
        assert set(files) == set(SOURCES[name].files)
        digests = {file: hashlib.sha256(files[file]).hexdigest() for file in SOURCES[name].files}
        monkeypatch.setitem(SOURCES, name, Source([], digests))
        server.files |= {f"{name}/{file}": content for file, content in files.items()}

    return publish


@pytest.fixture
def mnist(tmp_path, publish):
    for name, label in ("mnist", 1), ("fashion-mnist", 7):
        folder = write_mnist(tmp_path / name, suffix=".gz", pack=gzip.compress, labels=[label] * 5)
        publish(name, {file.name: file.read_bytes() for file in folder.iterdir()})


def test_each_data_set_is_downloaded_once(server, mnist):
    for _ in range(2):
        assert datasets.load_mnist().y_test.tolist() == [1, 1]
        assert datasets.load_fashion_mnist().y_test.tolist() == [7, 7]
        assert len(server.requests) == 8


def test_cifar10_stays_an_archive(publish, cache):
    publish("cifar10", {"cifar-10-binary.tar.gz": gzip.compress(tar(batches()))})
    assert datasets.load_cifar10().y_test.tolist() == [5, 5]
    assert [file.name for file in (cache / "cifar10").iterdir()] == ["cifar-10-binary.tar.gz"]


def test_real_files_pass_the_real_hashes(server, cache, data_dir):
    for name in "mnist", "silhouettes":
        server.files |= {f"{name}/{f.name}": f.read_bytes() for f in (data_dir / name).iterdir()}
    assert len(datasets.load_silhouettes().y_train) == 4100
    # Copies of the largest file are often compressed anew.
    (cache / "mnist").mkdir()
    (cache / "mnist" / FIRST).touch()
    assert len(list(_files.download("mnist").iterdir())) == 4


@pytest.mark.parametrize(
    ("manner", "cause"),
    [("gone", "404"), ("portal", "wrong SHA-256"), ("cut", "Incomplete"), ("silent", "timed out")],
)
def test_a_failure_is_named_and_leaves_nothing(server, mnist, cache, monkeypatch, manner, cause):
    with monkeypatch.context() as patch:
        patch.setenv("PSD_MIRROR", f"{server.url}/{manner}")
        patch.setattr(_files, "TIMEOUT", 0.05 if manner == "silent" else 20)
        with pytest.raises(OSError, match=f"could not download {FIRST} .*{cause}.*put the file in"):
            datasets.load_mnist()
    assert not list((cache / "mnist").iterdir())
    assert datasets.load_mnist().y_test.tolist() == [1, 1]


def test_no_connection_is_named(server, mnist):
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match=r"refused.*\)\. Without a connection, give the folder"):
        datasets.load_mnist()


def test_the_next_mirror_is_tried(server, mnist, monkeypatch):
    mirrors = [f"{server.url}/{manner}/mnist" for manner in ("gone", "portal", "good")]
    monkeypatch.setitem(SOURCES, "mnist", SOURCES["mnist"]._replace(mirrors=mirrors))
    monkeypatch.delenv("PSD_MIRROR")
    assert datasets.load_mnist().y_test.tolist() == [1, 1]


def test_an_interrupt_leaves_nothing(mnist, cache, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.std.tqdm.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        datasets.load_mnist()
    assert not list((cache / "mnist").iterdir())


@pytest.mark.parametrize("spelling", [{"joint": "."}, {"suffix": ".gz", "pack": gzip.compress}])
def test_a_users_copy_in_the_cache_is_neither_refused_nor_replaced(server, mnist, cache, spelling):
    write_mnist(cache / "mnist", labels=[4] * 5, **spelling)
    assert datasets.load_mnist().y_test.tolist() == [4, 4]
    assert not server.requests


def test_a_path_or_a_mirror_that_is_off_never_downloads(server, mnist, cache, monkeypatch):
    cache.mkdir()
    with pytest.raises(FileNotFoundError):
        datasets.load_mnist(cache)
    monkeypatch.setitem(SOURCES, "mnist", SOURCES["mnist"]._replace(mirrors=[f"{server.url}/gone"]))
    monkeypatch.setenv("PSD_MIRROR", "off")
    with pytest.raises(OSError, match="while PSD_MIRROR is off"):
        datasets.load_mnist()
    assert not server.requests


def test_a_cache_that_cannot_be_made_is_named(mnist, cache):
    cache.touch()
    with pytest.raises(OSError, match=r"Not a directory.*PSD_CACHE"):
        datasets.load_mnist()


def test_tests_have_no_mirrors():
    assert not any(map(_files._mirrors, SOURCES))
