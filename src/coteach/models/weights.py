"""The local weights file of a backbone, downloaded if it is missing or damaged.

Finding a cached built-in backbone imports neither torch nor an HTTP client.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from huggingface_hub import constants

from coteach.config.settings import DINOV2_BASE, DINOV2_SMALL, MOBILENETV4_SMALL, SIGLIP2_BASE
from coteach.errors import (
    CoteachError,
    WeightsError,
    build_unknown_name_error,
    format_parameter,
    quote_name,
)
from coteach.models import hub_cache

if TYPE_CHECKING:
    from coteach.models.checkpoints import RemoteTensor

WEIGHTS_SUFFIXES = {".safetensors", ".pt", ".pth", ".bin"}
HUB_PREFIXES = ("hf-hub:", "hf_hub:")
SAFETENSORS_FILENAME = "model.safetensors"
OPEN_CLIP_FILENAME = "open_clip_model.safetensors"
IMAGE_TOWER_PREFIX = "visual.trunk."


class Pin(NamedTuple):
    revision: str
    sha256: str
    # If set, `revision` is of this repository, and `sha256` is of the image tower alone.
    open_clip_repository: str | None = None
    licence: str = "apache-2.0"


PINS = {
    DINOV2_SMALL: Pin(
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
    DINOV2_BASE: Pin(
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
    ),
    SIGLIP2_BASE: Pin(
        "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
        "e7cc1479685c9b5d7e9cf6c9737d55276b0a9b1c543b8f7b0f2626e0e3145b94",
        "timm/ViT-B-16-SigLIP2",
    ),
    "resnet18.tv_in1k": Pin(
        "bbd144b3e5565108aad885f145491d11bc6ce807",
        "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
        licence="bsd-3-clause",
    ),
    MOBILENETV4_SMALL: Pin(
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    ),
}


def resolve_weights(name: str) -> Path | None:
    """Return the local file with the pretrained weights of the backbone `name`.

    No request is sent if the file is cached and intact. The paper's networks train from scratch,
    so they give None. Raises WeightsError if the weights cannot be obtained, and CoteachError if
    `name` is no backbone.
    """
    if (path := Path(name)).is_file():
        return path
    with translate_errors(f"cannot load the weights of {name}", _format_offline_remedy()):
        if name.startswith(HUB_PREFIXES):
            config = read_hub_config(name)[1]
            filename = config.get("pretrained_cfg", config).get("hf_hub_filename")
            return _resolve_hub_file(name.partition(":")[2], _list_filenames(filename))
        if (timm_name := name.removeprefix("timm/")) in PINS:
            return _resolve_pinned(timm_name)
        return _resolve_unpinned(timm_name)


def describe_source(name: str) -> str:
    """Where the pretrained weights of the backbone `name` are from, and under which licence."""
    location, licence = "a local file", None
    if pin := PINS.get(name := name.removeprefix("timm/")):
        repository = pin.open_clip_repository or f"timm/{name}"
        location, licence = f"https://huggingface.co/{repository}", pin.licence
    elif name.startswith("paper-"):
        return "trained from scratch"
    elif name.startswith(HUB_PREFIXES):
        location = f"https://huggingface.co/{name.partition(':')[2].partition('@')[0]}"
    elif Path(name).suffix not in WEIGHTS_SUFFIXES and is_timm_model(name):
        import timm

        config: Any = timm.get_pretrained_cfg(name)
        location = f"https://huggingface.co/{config.hf_hub_id}" if config.hf_hub_id else config.url
        licence = config.license
    return f"weights from {location}, under the licence {licence or 'that their publisher states'}"


def read_hub_config(name: str) -> tuple[Path, dict[str, Any]]:
    """Return the local path and the content of the config.json of `hf-hub:OWNER/NAME`."""
    hub_id = name.partition(":")[2]
    with translate_errors(f"cannot download the config.json of {name}", _format_offline_remedy()):
        path = _resolve_hub_file(hub_id, ["config.json"])
        if (config := _try_read_json(path)) is None:  # It has no SHA-256 to reveal damage.
            path.resolve().unlink()
            config = _try_read_json(path := _resolve_hub_file(hub_id, ["config.json"]))
    if not isinstance(config, dict) or "architecture" not in config:
        raise CoteachError(f"the config.json of {name} is not that of a timm model")
    return path, config


def is_timm_model(name: str) -> bool:
    import timm

    try:
        return timm.is_model(name) and timm.get_pretrained_cfg(name) is not None
    except RuntimeError:  # a known architecture with an unknown tag
        return False


def check_timm_name(name: str) -> None:
    """Raise CoteachError unless timm has a model `name`."""
    import timm

    from coteach.models.paper_networks import PAPER_BACKBONES

    if is_timm_model(name):
        return
    if Path(name).suffix in WEIGHTS_SUFFIXES:
        raise CoteachError(f"the weights file {name} does not exist")
    raise build_unknown_name_error("backbone", name, [*PAPER_BACKBONES, *timm.list_pretrained()])


def resolve_pinned_file(repository: str, filename: str, revision: str, sha256: str) -> Path:
    path = hub_cache.find_file_by_digest(repository, filename, sha256)
    return path or _download_hub_file(repository, filename, revision, sha256)


def get_assets_directory(name: str) -> Path:
    """The directory for the parts of the OpenCLIP checkpoint of the pinned backbone `name`."""
    root = Path(constants.HF_ASSETS_CACHE).expanduser().absolute() / "coteach"
    return root / str(PINS[name].open_clip_repository).replace("/", "--") / "default"


def list_checkpoint_tensors(name: str, prefix: str) -> dict[str, "RemoteTensor"]:
    """Fetch the header of the OpenCLIP checkpoint of the pinned backbone `name`."""
    from coteach.models.checkpoints import list_tensors
    from coteach.models.downloads import fetch_metadata

    pin = PINS[name]
    *_, checkpoint = fetch_metadata(str(pin.open_clip_repository), OPEN_CLIP_FILENAME, pin.revision)
    return list_tensors(checkpoint, prefix)


def _resolve_pinned(name: str) -> Path:
    pin = PINS[name]
    if pin.open_clip_repository is None:
        return resolve_pinned_file(f"timm/{name}", SAFETENSORS_FILENAME, pin.revision, pin.sha256)
    path = get_assets_directory(name) / "image_tower.safetensors"
    if not hub_cache.is_intact(path, pin.sha256):
        from coteach.models.checkpoints import download_tensors

        download_tensors(list_checkpoint_tensors(name, IMAGE_TOWER_PREFIX), path, pin.sha256)
    return path


def _resolve_unpinned(name: str) -> Path | None:
    import timm
    import torch

    from coteach.models.paper_networks import PAPER_BACKBONES

    if name in PAPER_BACKBONES:
        return None
    check_timm_name(name)
    config: Any = timm.get_pretrained_cfg(name)
    if config.hf_hub_id:
        if (tagged_name := config.hf_hub_id.removeprefix("timm/")) in PINS:
            return _resolve_pinned(tagged_name)
        return _resolve_hub_file(config.hf_hub_id, _list_filenames(config.hf_hub_filename))
    if not config.url:
        raise WeightsError(f"timm has no pretrained weights for {name}")
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlsplit(config.url).path).name)
    if not path.is_file():
        from coteach.models.downloads import download_url

        download_url(config.url, path)
    return path


def _list_filenames(filename: str | None) -> list[str]:
    """The names that timm tries for a configuration's `hf_hub_filename`, safetensors first."""
    filename = filename or "pytorch_model.bin"
    if not filename.endswith(".bin"):
        return [filename]
    known = {
        "pytorch_model.bin": SAFETENSORS_FILENAME,
        "open_clip_pytorch_model.bin": OPEN_CLIP_FILENAME,
    }
    return [known.get(filename, f"{filename.removesuffix('.bin')}.safetensors"), filename]


def _resolve_hub_file(hub_id: str, filenames: Sequence[str]) -> Path:
    """The first of `filenames` that is cached, or else that exists in `OWNER/NAME[@REVISION]`."""
    repository, _, revision = hub_id.partition("@")
    revision = revision or "main"
    for filename in filenames:
        if ".." in (parts := Path(filename)).parts or parts.anchor:
            raise OSError(f"the file name {quote_name(filename)} is outside the repository")
        if path := hub_cache.find_file(repository, filename, revision):
            return path
    from huggingface_hub.errors import EntryNotFoundError

    for filename in filenames[:-1]:
        with suppress(EntryNotFoundError):
            return _download_hub_file(repository, filename, revision)
    return _download_hub_file(repository, filenames[-1], revision)


def _download_hub_file(
    repository: str, filename: str, revision: str, sha256: str | None = None
) -> Path:
    from coteach.models.downloads import download_file, fetch_metadata

    commit, etag, source = fetch_metadata(repository, filename, revision)
    blob_path = hub_cache.get_repository_directory(repository) / "blobs" / (sha256 or etag)
    download_file([source], blob_path, sha256 or hub_cache.parse_sha256(etag))
    return hub_cache.link_blob(blob_path, filename, commit, revision)


def _format_offline_remedy() -> str:
    return f"pass {format_parameter('backbone')} a weights file for the architecture"


def _try_read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return None


@contextmanager
def translate_errors(message: str, offline_remedy: str = "") -> Iterator[None]:
    """Raise a failure to obtain a file as a WeightsError that starts with `message`."""
    try:
        yield
    except CoteachError:
        raise
    except Exception as error:  # The hub's client has no base class for its errors.
        from coteach.models.downloads import describe_failure

        raise WeightsError(f"{message}: {describe_failure(error, offline_remedy)}") from error
