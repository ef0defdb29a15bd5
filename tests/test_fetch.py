import hashlib
import io
import re
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from layouts import write_cebab, write_cub, write_mnist

from cbmlib.data import downloads, load


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body, fault = self.server.files[self.path[1:]], self.server.fault
        if fault == "page":
            body = b"\n<!DOCTYPE html><html>Please sign in</html>"
        self.send_response(404 if fault == "gone" else 200)
        if fault != "cut, length unknown":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault.startswith("cut") else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CBMLIB_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, archive = tmp_path_factory.mktemp("served"), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for entry in write_cub(folder / "cub").parent.iterdir():
            tar.add(entry, entry.name)
    mnist = {file.name: file.read_bytes() for file in write_mnist(folder).iterdir()}
    reviews = write_cebab(folder)
    return mnist | {"CUB_200_2011.tgz": archive.getvalue(), reviews.name: reviews.read_bytes()}


@pytest.fixture
def server(files, monkeypatch):
    """Serves made-up files, in place of the real addresses and checksums."""
    served = HTTPServer(("127.0.0.1", 0), Handler)
    served.files = dict(files)
    served.fault, served.requests = "", []
    served.address = f"http://127.0.0.1:{served.server_port}"
    for name, download in list(downloads.DOWNLOADS.items()):
        sums = {
            file: hashlib.new(download.algorithm, served.files[file]).hexdigest()
            for file in download.checksums
        }
        monkeypatch.setitem(
            downloads.DOWNLOADS, name, replace(download, address=served.address, checksums=sums)
        )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


@pytest.mark.slow
def test_fetched_data_is_listed_and_loads(cli, server, root):
    assert "cbmlib data fetch cub" in cli("data")[1].out
    code, printed = cli("data", "fetch", "mnist", "cub")
    assert code == 0
    assert "100%" in printed.err  # the progress bar
    assert sorted(entry.name for entry in root.iterdir()) == [
        "CUB_200_2011",
        "MNIST",
        "attributes.txt",
    ]
    assert (len(load("cub")["test"]), len(load("mnist")["test"])) == (9, 2400)
    states = dict(line.split()[:2] for line in cli("data")[1].out.splitlines()[3:])
    assert [name for name, state in states.items() if state == "present"] == ["mnist", "cub"]

    server.requests.clear()
    assert "already" in cli("data", "fetch", "cub")[1].out
    assert not server.requests


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "was cut short"),
        ("cut, length unknown", "checksum"),
        ("page", "a web page in place of the archive"),
        ("gone", "(404)"),
    ],
)
def test_a_bad_download_leaves_nothing_and_can_be_retried(cli, server, root, fault, message):
    server.fault = fault
    assert message in cli("data", "fetch", "cub")[0]
    assert not [path for path in root.rglob("*") if path.is_file()]
    server.fault = ""
    assert cli("data", "fetch", "cub")[0] == 0


def test_cebab_is_fetched_from_a_mirror_only_with_the_right_hash(cli, server, root):
    name, command = "CEBaB-v1.1.zip", ["data", "fetch", "cebab", "--mirror", f"{server.address}/m"]
    server.files[f"m/{name}"] = server.files[name] + b"changed"
    assert "checksum" in cli(*command)[0] and not (root / "CEBaB").exists()
    server.files[f"m/{name}"] = server.files[name]
    assert cli(*command)[0] == 0 and len(load("cebab")["test"]) == 60


@pytest.mark.parametrize("fault", ["gone", "cut", "cut, length unknown", "page"])
def test_a_failed_download_takes_the_file_by_hand_where_it_says(cli, server, root, fault):
    server.fault = fault
    place = re.search("put it into (.*), and", cli("data", "fetch", "cebab")[0])[1]
    Path(place, "CEBaB-v1.1.zip").write_bytes(server.files["CEBaB-v1.1.zip"])
    assert cli("data", "fetch", "cebab")[0] == 0 and load("cebab")


def test_a_mirror_replaces_the_address(cli, server, root):
    server.files["elsewhere/CUB_200_2011.tgz"] = server.files["CUB_200_2011.tgz"]
    assert cli("data", "fetch", "cub", "--mirror", f"{server.address}/elsewhere/")[0] == 0
    assert server.requests == ["/elsewhere/CUB_200_2011.tgz"]


def test_an_incomplete_folder_is_not_overwritten(cli, server, root):
    notes = root / "CUB_200_2011" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    assert "Move it away" in cli("data", "fetch", "cub")[0]
    assert notes.read_text() == "mine"


def test_names_are_checked_before_any_download(cli, server, root):
    assert "licence" in cli("data", "fetch", "mnist", "chexpert")[0]
    assert "Did you mean 'mnist'" in cli("data", "fetch", "minst")[0]
    assert not server.requests
