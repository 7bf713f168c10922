"""Data behind hf:// and http://. Every client talks only to the test's own server on loopback."""

import random
import time
import zipfile
from email.utils import formatdate

import fsspec
import pytest
from huggingface_hub import constants, get_session
from support import CLASSES
from support.archiving import encode_png, make_class_files, write_archive
from support.dataset_hub import REPOSITORY, HubServer

import coteach
from coteach.data.digests import compute_digests
from coteach.data.listing import ReadOptions
from coteach.data.sources import ranges, read_sources, remote
from coteach.loaders.decoding import prefetch_items
from coteach.pipeline.read import read_data

ROOT = f"hf://{REPOSITORY}"


def require_loopback(request):
    assert request.url.host == "127.0.0.1"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubServer() as server:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(get_session().event_hooks, "request", [require_loopback])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 60)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url})
        server.files["small.zip"] = write_archive(
            tmp_path / "s.zip", make_class_files()
        ).read_bytes()
        yield server
        server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    monkeypatch.setattr(remote, "sleep", (delays := []).append)
    return delays


def upload_shuffled_archive(hub, path, count=150):
    generator = random.Random(0)
    files = {
        f"{CLASSES[n % 3]}/{n}.png": encode_png(n % 3, n) + generator.randbytes(20_000)
        for n in generator.sample(range(count), count)
    }
    hub.files[path.name] = write_archive(path, files, zipfile.ZIP_STORED).read_bytes()
    return files


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_each_pass_downloads_an_archive_once_in_large_ranges(hub, name, tmp_path):
    files = upload_shuffled_archive(hub, tmp_path / name)
    rows = read_data(f"{ROOT}/{name}", ReadOptions()).rows
    for run_pass in (
        lambda: len(set(compute_digests(rows.sources).values.values())) == len(files),
        lambda: [i.content for i in prefetch_items(rows.sources)] == [files[n] for n in rows.names],
        lambda: coteach.inspect(f"{ROOT}/{name}")["used"] == len(files),
    ):
        hub.paths.clear()
        hub.download_sizes.clear()
        assert run_pass()
        assert len(hub.paths) <= 12
        assert 0.9 < sum(hub.download_sizes) / len(hub.files[name]) < 1.1


def test_sparse_reads_download_little_else(hub, tmp_path, monkeypatch):
    """The sources are in random order, repeat, and span several windows and requests."""
    monkeypatch.setattr(ranges, "MAX_WINDOW_BYTES", 200_000)
    monkeypatch.setattr(ranges, "MAX_REQUEST_BYTES", 70_000)
    files = upload_shuffled_archive(hub, tmp_path / "a.zip", 60)
    rows = random.Random(1).choices(list(read_data(f"{ROOT}/a.zip", ReadOptions()).rows), k=30)
    expected = [files[row.name] for row in rows]
    hub.download_sizes.clear()
    assert list(read_sources([row.source for row in rows])) == expected
    assert max(hub.download_sizes) <= 70_000
    assert sum(hub.download_sizes) < 2 * sum(map(len, expected))


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": "7"}, [7, 7]),
        (503, {"Retry-After": "7"}, [7, 7]),
        (429, {"Retry-After": formatdate(0, usegmt=True)}, [0, 0]),
        (429, {"RateLimit": '"api";r=0;t=55'}, [55, 55]),
        (429, {}, [1, 2]),
    ],
)
@pytest.mark.parametrize("protocol", ["hf", "http"])
def test_a_rate_limit_is_waited_for(hub, delays, protocol, status, headers, expected):
    limited_path = f"/api/{REPOSITORY}" if protocol == "hf" else "/small.zip"
    hub.choose_error = lambda path, _: (
        path.endswith(limited_path) and len(delays) < 2 and (status, headers)
    )
    root = ROOT if protocol == "hf" else f"{hub.url}/{REPOSITORY}/resolve/main"
    assert coteach.inspect(f"{root}/small.zip")["used"] == 6
    assert delays == expected


def test_a_rate_limit_on_a_download_is_waited_for(hub, monkeypatch):
    """The Hub's client retries these itself."""
    monkeypatch.setattr(time, "sleep", (delays := []).append)
    hub.choose_error = lambda path, _: (
        "/resolve/" in path and not delays and (429, {"Retry-After": "7"})
    )
    assert coteach.inspect(f"{ROOT}/small.zip")["used"] == 6
    assert max(delays) >= 7


@pytest.mark.parametrize(("seconds", "retry_count"), [(1, remote.MAX_RETRIES), (86_400, 0)])
@pytest.mark.parametrize("protocol", ["hf", "http"])
def test_a_lasting_rate_limit_stops_the_command(hub, delays, protocol, seconds, retry_count):
    hub.choose_error = lambda *_: (429, {"Retry-After": str(seconds)})
    root = ROOT if protocol == "hf" else f"{hub.url}/{REPOSITORY}/resolve/main"
    with pytest.raises(coteach.CoteachError, match=f"cannot read {protocol}://.*429"):
        coteach.inspect(f"{root}/small.zip")
    assert len(delays) == retry_count
    assert len(hub.paths) <= 2 * (retry_count + 1)  # a HEAD and a GET for each attempt


@pytest.mark.parametrize(
    ("limited_path", "status", "code"),
    [("/", 401, "RepoNotFound"), ("/", 404, "RepoNotFound"), ("/resolve/", 403, "GatedRepo")],
)
@pytest.mark.parametrize("url", [ROOT, f"{ROOT}/small.zip"])
def test_a_private_repository_asks_for_a_token(hub, url, limited_path, status, code, monkeypatch):
    hub.choose_error = lambda path, headers: (
        limited_path in path
        and headers["Authorization"] != "Bearer valid"
        and (status, {"X-Error-Code": code})
    )
    with pytest.raises(coteach.CoteachError, match="private or gated.*HF_TOKEN"):
        coteach.inspect(url)
    monkeypatch.setenv("HF_TOKEN", "valid")
    assert coteach.inspect(url)["used"] == 6


def test_a_file_is_missing_until_it_is_uploaded(hub):
    with pytest.raises(coteach.CoteachError, match="new.zip does not exist"):
        coteach.inspect(f"{ROOT}/new.zip")
    hub.files["new.zip"] = hub.files["small.zip"]
    assert coteach.inspect(f"{ROOT}/new.zip")["used"] == 6
