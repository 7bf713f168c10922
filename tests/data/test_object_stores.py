"""Data behind URLs. Every client here talks only to the test's own server on loopback."""

import contextlib
import io
import os
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import CLASSES, read_rows, run_cli
from support import review as review_support
from support.archiving import encode_png, make_class_files, make_samples, read_tree, write_archive
from support.s3_server import S3Server

import coteach
from coteach.data.digests import add_digests
from coteach.data.listing import ReadOptions
from coteach.data.sources import read_bytes, remote_file
from coteach.data.sources.store import Store
from coteach.pipeline.read import read_data

PHOTOS, PAGE_SIZE = "s3://data/photos", 25


@pytest.fixture(scope="module")
def running_server(photos, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        absent_path = str(tmp_path_factory.mktemp("aws") / "absent")
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": absent_path,
            "AWS_SHARED_CREDENTIALS_FILE": absent_path,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "MOTO_S3_DEFAULT_MAX_KEYS": str(PAGE_SIZE),
        }.items():
            patch.setenv(name, value)
        server = S3Server()
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        server.put_objects("data", read_tree(photos, "photos/") | {"photos/red/": b""})
        server.put_objects("data", make_class_files(prefix="small/"))
        yield server
        server.server.shutdown()


@pytest.fixture
def s3(running_server):
    running_server.requests.clear()
    running_server.choose_fault = lambda request: None
    return running_server


def require_concurrent_downloads(s3, count=12):
    """The first downloads are held until `count` of them have arrived."""
    barrier, is_met = threading.Barrier(count), threading.Event()

    def hold_download(request):
        if request.range and not is_met.is_set():
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait(60)
                is_met.set()
                barrier.abort()

    s3.choose_fault = hold_download
    return is_met


def test_a_bucket_gives_the_run_of_its_directory(
    s3, photos, finished_run, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    is_concurrent = require_concurrent_downloads(s3)
    run = coteach.audit(f"{PHOTOS}/", **tiny)
    assert is_concurrent.is_set()
    assert any("continuation-token" in request.query for request in s3.requests)
    assert run.directory == tmp_path / "runs/photos" and run.record.data.path == PHOTOS
    assert read_rows(run.directory / "labels.csv") == read_rows(finished_run / "labels.csv")
    assert not any(b"dummy" in content for content in read_tree(run.directory).values())

    # Only an object that has changed is downloaded again.
    name = "red/0-1.png"
    s3.put_objects("data", {f"photos/{name}": encode_png(0, 777)})
    s3.requests.clear()
    coteach.audit(PHOTOS, tmp_path / "again", **tiny)
    s3.put_objects("data", {f"photos/{name}": (photos / name).read_bytes()})
    assert Counter(r.path for r in s3.list_downloads()).most_common(1)[0][0].endswith(name)
    assert len(s3.list_downloads()) < 60  # The report shows some of the 120.

    is_concurrent = require_concurrent_downloads(s3)
    trained = coteach.load(finished_run)
    remote, local = trained.predict(f"{PHOTOS}/red"), trained.predict(photos / "red")
    assert is_concurrent.is_set() and remote[0].image == f"{PHOTOS}/red/0-1.png"
    assert [p[1:] for p in remote] == [p[1:] for p in local]
    assert trained.evaluate("s3://data/small")["count"] == 6
    run.relabel(tmp_path / "clean", threshold=0.5)
    assert set(read_tree(photos).values()) < set(read_tree(tmp_path / "clean").values())


def test_the_review_page_serves_a_bucket_despite_a_wrong_registry(s3, tiny, tmp_path, monkeypatch):
    run = coteach.audit("s3://data/small", tmp_path / "run", **tiny).directory
    # As Windows does where an editor has registered the suffix.
    script = "import mimetypes, coteach.cli as c; mimetypes.add_type('text/plain', '.js'); c.main()"
    monkeypatch.setattr(review_support, "COTEACH", [sys.executable, "-c", script])
    name = next((Path(coteach.__file__).parent / "review/static").glob("*.js")).name
    server = review_support.Server(run)
    try:
        assert urlopen(server.address + name).headers.get_content_type() == "text/javascript"
        image = urlopen(f"{server.address}images/{server.get('overview')['run']}/full/0")
        assert Image.open(image).size == (32, 32)
    finally:
        server.process.kill()
        server.process.communicate()


def test_the_command_line_takes_urls(s3, finished_run):
    printed = run_cli("predict", finished_run, "s3://data/small/red/0-0.png").stdout
    assert printed.splitlines()[1].startswith("s3://data/small/red/0-0.png,red,")
    error = run_cli("inspect", "s3://data/absent", ok=False).stderr
    assert error == "error: s3://data/absent does not exist\n"


def test_a_dropped_connection_is_retried(s3):
    seen = set()

    def drop_first_attempt(request):
        is_first = request not in seen
        seen.add(request)
        return "drop" if is_first and request.method == "GET" else None

    s3.choose_fault = drop_first_attempt
    assert coteach.inspect("s3://data/small", decode_all=True)["used"] == 6
    assert set(Counter(s3.list_downloads()).values()) == {2}


@pytest.mark.parametrize("fault", ["drop", 403])
def test_an_outage_stops_the_run_and_skips_nothing(fault, s3, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    s3.put_objects("data", make_class_files(prefix=f"{fault}/"))
    s3.choose_fault = lambda request: fault if request.path.endswith("1-1.png") else None
    for command in (coteach.inspect, lambda url: coteach.audit(url, tmp_path / "run", **tiny)):
        with pytest.raises(coteach.CoteachError, match=f"cannot read s3://data/{fault}/green/1-1"):
            command(f"s3://data/{fault}")
    assert not (tmp_path / "run").exists()


def test_missing_objects_are_skipped(s3, tmp_path):
    expected = [{"image": "green/1-1.png", "reason": "file not found"}]
    s3.choose_fault = lambda request: 404 if request.path.endswith("1-1.png") else None
    assert coteach.inspect("s3://data/small")["skipped"] == expected  # deleted since the listing
    table = "image,label\n" + "".join(f"{{0}}{n},{n[:3]}\n" for n in make_class_files())
    s3.put_objects("data", {"tables/a.csv": table.format("../small/").encode()})
    for name, prefix in (("relative.csv", ""), ("urls.csv", "s3://data/small/")):
        (tmp_path / name).write_text(table.format(prefix))
    for result in (
        coteach.inspect("s3://data/tables/a.csv"),
        coteach.inspect(tmp_path / "urls.csv"),
        coteach.inspect(tmp_path / "relative.csv", image_directory="s3://data/small"),
    ):
        assert (result["found"], result["used"]) == (6, 5)
    with pytest.raises(coteach.CoteachError, match="s3://absent/photos does not exist"):
        coteach.inspect("s3://absent/photos")


def test_a_large_table_takes_no_request_for_each_image(s3, photos):
    names = [f"all/{name.replace('/', '-')}" for name in read_tree(photos)]
    table = "image,label\n" + "".join(f"{name},{name[4:7]}\n" for name in names)
    objects = {f"a/b/images/{name}": encode_png(0, 0) for name in names}
    s3.put_objects("data", objects | {"a/b/labels.csv": table.encode()})
    listing = read_data("s3://data/a/b/labels.csv", ReadOptions())
    assert listing.rows.problems == [""] * 120 and len(s3.requests) < 120


def test_a_table_cannot_direct_requests_to_a_host(s3, tmp_path):
    rows = (f"{s3.url}/data/small/{name},{name[:3]}\n" for name in make_class_files())
    (tmp_path / "a.csv").write_text("image,label\n" + "".join(rows))
    assert coteach.inspect(tmp_path / "a.csv")["used"] == 0 and not s3.requests


def test_archives_and_parquet_in_a_bucket(s3, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_file, "BLOCK_SIZE", 50_000)
    padding = np.random.default_rng(0).bytes(400_000)
    images = [{"bytes": encode_png(n % 3, n) + padding, "path": f"{n}.png"} for n in range(9)]
    table = pa.table({"image": images, "label": CLASSES * 3})
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=4, compression="none")
    samples = make_samples(9, sidecar=lambda kind: {"cls": CLASSES[kind], "bin": "x" * 70_000})
    write_archive(tmp_path / "shards/0.tar", samples)
    write_archive(tmp_path / "a.zip", make_class_files(3) | {"notes.md": padding})
    s3.put_objects("data", read_tree(tmp_path) | {"parquet/train.parquet": buffer.getvalue()})
    for url in ("s3://data/a.zip", f"{s3.url}/data/a.zip", "s3://data/shards", "s3://data/parquet"):
        result = coteach.inspect(url, decode_all=True)
        assert result["classes"] == {name: {"train": 3} for name in CLASSES}, url

    # As the review page does: one request for an image, without the shard's index.
    findings = coteach.audit("s3://data/shards", tmp_path / "run", **tiny).findings
    Store().activate()
    s3.requests.clear()
    name = findings.get_cell("image", 0).removeprefix("0.tar/")
    assert read_bytes(findings.get_source(0)) == samples[name]
    assert len(s3.list_downloads()) == 1


def test_ranks_divide_the_reading(s3, tmp_path):
    for n in range(2):
        write_archive(tmp_path / f"ranks/{n}.tar", make_samples(9, 5000 + 100 * n))
    s3.put_objects("data", read_tree(tmp_path))
    downloads = []

    def map_on_two_ranks(function, items):
        results, middle = [], len(items) // 2
        for part in (items[:middle], items[middle:]):
            s3.requests.clear()
            results.append(function(part))
            downloads.append({request.path for request in s3.list_downloads()})
        return results

    listing = read_data("s3://data/ranks", ReadOptions(map_slices=map_on_two_ranks))
    assert len(set(add_digests(listing, map_on_two_ranks)[0].rows.digests)) == 18
    # Each rank scans one shard, and then computes the digests of that shard's images.
    assert downloads == [{"/data/ranks/0.tar"}, {"/data/ranks/1.tar"}] * 2


@pytest.mark.parametrize(
    "template",
    [
        "s3://key:hunter2@data/photos",
        "s3://key:hunter2/x@data/photos",
        "http://hunter2@{host}/data/a.zip",
        "http://{host}/data/a.zip?X-Amz-Signature=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_unprinted(template, s3, photos, finished_run):
    url, run = template.format(host=s3.url.removeprefix("http://")), coteach.load(finished_run)
    for call in (
        lambda: coteach.train(url),
        lambda: coteach.train(Path(url)),
        lambda: coteach.train(photos, url),
        lambda: coteach.train(photos, image_directory=url),
        lambda: run.predict(url),
        lambda: run.evaluate(photos, image_directory=url),
    ):
        with pytest.raises(coteach.CoteachError, match="must not contain a password") as caught:
            call()
        assert "hunter2" not in str(caught.value)
    assert not s3.requests


def test_only_data_can_be_a_url(s3, photos):
    with pytest.raises(coteach.CoteachError, match="s3://data/run must be a local path"):
        coteach.train(photos, "s3://data/run")
    with pytest.raises(coteach.CoteachError, match="Protocol not known: nonesuch"):
        coteach.inspect("nonesuch://data")


def test_a_missing_extra_names_its_install_command(s3):
    script = """
import sys
sys.modules["s3fs"] = sys.modules["gcsfs"] = None
import coteach
for url in ("s3://data/photos", "gs://data/photos"):
    try:
        coteach.inspect(url)
    except coteach.CoteachError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    for line, extra in zip(lines, ["s3", "gs"], strict=True):
        assert "pip install" in line and f".[{extra}]" in line


def test_local_data_imports_no_storage_client(clean_photos, finished_run):
    script = (
        f"import sys, coteach; coteach.load({str(finished_run)!r}).predict({str(clean_photos)!r});"
        "print(sorted({'fsspec', 'tarfile', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
