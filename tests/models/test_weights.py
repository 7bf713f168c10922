"""Weights are downloaded once, verified, and then found with no request."""

import dataclasses
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tomllib
from importlib.resources import files
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import timm
from huggingface_hub import constants
from support.hub_server import COMMIT

from coteach.config import settings
from coteach.config.budget import BUDGETS
from coteach.errors import CoteachError, WeightsError
from coteach.models import downloads, hub_cache, weights
from coteach.models.paper_networks import PAPER_BACKBONES
from coteach.models.weights import Pin, resolve_weights

TENSORS = {"weight": np.random.default_rng(0).random(30_000)}
CONTENT = safetensors.numpy.save(TENSORS)
SHA256 = hashlib.sha256(CONTENT).hexdigest()
TEXT_BYTES = 400_000


def compute_tower_digest():
    header = {"weight": {"dtype": "F64", "shape": [30_000], "data_offsets": [0, 240_000]}}
    encoded = json.dumps(header).encode().ljust(80)
    content = len(encoded).to_bytes(8, "little") + encoded + TENSORS["weight"].tobytes()
    return hashlib.sha256(content).hexdigest()


@pytest.fixture(autouse=True)
def publish_models(hub, monkeypatch):
    checkpoint = {"visual.trunk.weight": TENSORS["weight"], "text.a": np.zeros(TEXT_BYTES // 8)}
    hub.files |= {
        "timm/pinned/model.safetensors": CONTENT,
        "owner/clip/open_clip_model.safetensors": safetensors.numpy.save(checkpoint),
        "timm/test_vit.r160_in1k/model.safetensors": CONTENT,
        "owner/model/model.safetensors": CONTENT,
        "owner/model/config.json": b'{"architecture": "test_vit"}',
    }
    monkeypatch.setitem(weights.PINS, "pinned", Pin(COMMIT, SHA256))
    monkeypatch.setitem(weights.PINS, "tower", Pin(COMMIT, compute_tower_digest(), "owner/clip"))


@pytest.fixture(params=["pinned", "tower", "test_vit", "hf-hub:owner/model"])
def name(request):
    if request.param.startswith("hf-hub:"):
        weights.read_hub_config(request.param)
    return request.param


def check_resolution(name):
    path = resolve_weights(name)
    assert np.array_equal(safetensors.numpy.load_file(path)["weight"], TENSORS["weight"])
    return path


def set_body_faults(hub, name, faults):
    """A tower's first two requests read the checkpoint's header."""
    hub.faults["GET"] = itertools.chain([None] * 2 * (name == "tower"), faults)


def test_every_built_in_backbone_is_pinned():
    names = {name for name, *_ in (*settings.QUALITIES.values(), *BUDGETS.values())}
    names.add(settings.MOBILENETV4_SMALL)
    for recipe in (files("coteach.config") / "recipes").iterdir():
        names.add(tomllib.loads(recipe.read_text())["backbone"])
    assert names - PAPER_BACKBONES.keys() == weights.PINS.keys() - {"pinned", "tower"}


def test_cached_weights_need_no_request_and_are_hashed_once(hub, name, monkeypatch):
    hashed, hash_file = [], hub_cache.hash_file
    monkeypatch.setattr(hub_cache, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    path = check_resolution(name)
    assert hub.sent_bytes < len(CONTENT) + 1000  # A tower comes without its text tower.
    hub.requests.clear()
    assert (resolve_weights(name), hub.requests, len(hashed)) == (path, [], 1)


def test_huge_timeouts_do_no_harm(name, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**12)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10**12)
    check_resolution(name)
    assert constants.HF_HUB_ETAG_TIMEOUT == 10**12


def test_transient_faults_are_retried_and_no_byte_is_sent_twice(hub, name):
    hub.faults["HEAD"] = iter([503, "disconnect", 429])
    hub.faults["GET"] = iter([503, 429, "disconnect", "truncate", "truncate", 503, None] * 3)
    check_resolution(name)
    assert hub.sent_bytes < len(CONTENT) + 1000


def test_a_failed_download_names_its_cause_and_the_next_one_resumes(hub, name):
    set_body_faults(hub, name, itertools.chain(["truncate"], itertools.repeat(503)))
    with pytest.raises(WeightsError, match=f"weights of {name}: HTTP 503 Service Unavailable"):
        resolve_weights(name)
    hub.faults["GET"] = iter(())
    check_resolution(name)
    assert hub.sent_bytes < len(CONTENT) + 1000


def test_a_server_that_ignores_ranges(hub, name):
    hub.supports_ranges = False
    set_body_faults(hub, name, ["truncate"])
    check_resolution(name)


def test_a_requested_delay_is_respected_up_to_a_limit(hub, monkeypatch):
    delays = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=delays.append))
    for hub.retry_after, name in ((7, "pinned"), (10**9, "tower")):
        hub.faults["GET"] = iter([429])
        check_resolution(name)
    assert delays == [7, downloads.MAX_WAIT_SECONDS]


@pytest.mark.parametrize("damaged", [b"", CONTENT[:-1] + b"x"], ids=["empty", "one byte"])
def test_a_damaged_file_is_downloaded_again(name, damaged):
    path = check_resolution(name)
    path.write_bytes(damaged)
    os.utime(path, (1, 1))  # The clock may not have ticked since the download.
    assert check_resolution(name) == path


def test_a_damaged_config_is_downloaded_again():
    path, config = weights.read_hub_config("hf-hub:owner/model")
    path.write_text("{")
    assert weights.read_hub_config("hf-hub:owner/model") == (path, config)


def test_content_with_another_digest_is_never_returned(hub, name):
    set_body_faults(hub, name, itertools.repeat("corrupt"))
    with pytest.raises(WeightsError, match="does not have the SHA-256"):
        resolve_weights(name)
    set_body_faults(hub, name, ["corrupt"])
    check_resolution(name)


def test_a_pin_outranks_what_the_hub_publishes(hub):
    hub.files["timm/pinned/model.safetensors"] = CONTENT[::-1]
    with pytest.raises(WeightsError, match=SHA256):
        resolve_weights("pinned")
    assert all(f"/resolve/{COMMIT}/" in path for _, path, _ in hub.requests)


def test_a_name_without_its_tag_has_the_same_pin(monkeypatch):
    monkeypatch.setitem(weights.PINS, "test_vit.r160_in1k", Pin(COMMIT, "0" * 64))
    with pytest.raises(WeightsError, match="SHA-256 0000"):
        resolve_weights("timm/test_vit")


def test_the_cache_is_shared_with_the_standard_client(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    monkeypatch.setitem(weights.PINS, "pinned", Pin("d" * 40, SHA256))  # at another commit
    for name in ("pinned", "test_vit.r160_in1k"):
        expected = huggingface_hub.hf_hub_download(f"timm/{name}", "model.safetensors")
        hub.requests.clear()
        assert resolve_weights(name).samefile(expected) and hub.requests == []
    path = resolve_weights("hf-hub:owner/model")
    assert path.samefile(huggingface_hub.try_to_load_from_cache("owner/model", path.name))
    assert huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_an_unverified_copy_of_a_tower_in_the_shared_cache_is_ignored(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    hub.files["timm/tower/model.safetensors"] = safetensors.numpy.save({"weight": np.zeros(3)})
    huggingface_hub.hf_hub_download("timm/tower", "model.safetensors")
    check_resolution("tower")


def test_a_file_system_without_symbolic_links(hub, monkeypatch):
    def refuse_link(*_):
        raise PermissionError

    monkeypatch.setattr(hub_cache.Path, "symlink_to", refuse_link)
    path = check_resolution("pinned")
    hub.requests.clear()
    assert (resolve_weights("pinned"), hub.requests) == (path, [])


def test_a_repository_with_only_a_pickle_or_its_own_file_name(hub):
    for index, filename in enumerate(["pytorch_model.bin", "weights/best.pth", "../outside.pth"]):
        config = {"hf_hub_filename": filename} if index else {}
        hub.files[f"owner/m{index}/{filename}"] = CONTENT
        hub.files[f"owner/m{index}/config.json"] = json.dumps(
            {"architecture": "test_vit", "pretrained_cfg": config}
        ).encode()
    assert resolve_weights("hf-hub:owner/m0").name == "pytorch_model.bin"
    assert resolve_weights("hf-hub:owner/m1@v2").read_bytes() == CONTENT
    assert any("/resolve/v2/weights/best.pth" in path for _, path, _ in hub.requests)
    with pytest.raises(WeightsError, match="outside the repository"):
        resolve_weights("hf-hub:owner/m2")


def test_the_token_is_sent_to_the_hub_but_not_to_other_urls(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "example")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    check_resolution("pinned")
    assert {headers["Authorization"] for *_, headers in hub.requests} == {"Bearer example"}
    hub.requests.clear()
    hub.files["release/a.pth"], hub.faults["GET"] = CONTENT, iter([503, "truncate"])
    config = timm.get_pretrained_cfg("test_vit")
    config = dataclasses.replace(config, hf_hub_id=None, url=f"{hub.url}/release/a.pth")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    assert check_resolution("test_vit") == tmp_path / "hub/checkpoints/a.pth"
    assert {headers["Authorization"] for *_, headers in hub.requests} == {None}


def test_offline_fails_without_a_retry(hub, name, monkeypatch):
    monkeypatch.setattr(downloads, "time", None)
    hub.stop()
    with pytest.raises(WeightsError, match="refused.*; connect to the network once"):
        resolve_weights(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match="HF_HUB_OFFLINE is set; connect"):
        resolve_weights(name)


def test_a_refusal_is_not_retried(hub):
    hub.faults["HEAD"] = itertools.repeat(401)
    with pytest.raises(WeightsError, match="HTTP 401.*set HF_TOKEN"):
        resolve_weights("pinned")
    assert len(hub.requests) == 1


def test_names_that_need_no_download(hub, tmp_path):
    (path := tmp_path / "a.safetensors").touch()
    assert resolve_weights(str(path)) == path
    assert resolve_weights("paper-vgg19") is None
    for name, message in {
        "resnet18x": "unknown backbone 'resnet18x'; did you mean",
        "absent.safetensors": "absent.safetensors does not exist",
        "test_vit.absent": "unknown backbone",
        "vit_huge_patch14_xp_224": "no pretrained weights",
    }.items():
        with pytest.raises(CoteachError, match=message):
            resolve_weights(name)
    assert hub.requests == []


def test_two_processes_share_one_download_and_import_no_torch(hub, tmp_path):
    script = f"""import sys
from coteach.models import downloads, weights
weights.PINS["pinned"] = weights.Pin({COMMIT!r}, {SHA256!r})
print(flush=True)
input()
print(weights.resolve_weights("pinned"), "torch" in sys.modules)"""
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
    }
    hub.faults["GET"] = iter(["truncate", 503])  # The retry's delay keeps the download open.
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    outputs = {process.communicate()[0].decode().strip() for process in processes}
    assert outputs == {f"{check_resolution('pinned')} False"}
    assert hub.sent_bytes == len(CONTENT)
