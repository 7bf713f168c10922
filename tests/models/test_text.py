"""Texts are embedded by a verified tower, of which only the necessary parts are downloaded."""

import itertools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from support import text_tower
from torch.nn import functional

from coteach.config.settings import DINOV2_SMALL, SIGLIP2_BASE
from coteach.errors import WeightsError
from coteach.features.text import embed_texts, has_text_tower
from coteach.models import text_weights, weights

BUILT_IN_PIN = text_weights.TEXT_PINS[SIGLIP2_BASE]
BLOCK_BYTES = text_tower.BLOCK_ROW_COUNT * 64 * 4


@pytest.fixture(autouse=True)
def tensors(hub, monkeypatch, tmp_path, empty_feature_cache):
    return text_tower.publish_text_tower(hub, monkeypatch, tmp_path)


def embed(*texts):
    return embed_texts(texts, SIGLIP2_BASE)


def compute_reference(tensors, content):
    """The float32 embedding of the bytes `content`, by torch's own transformer layer."""
    tensors = {key: torch.from_numpy(value) for key, value in tensors.items()}
    ids = [*(byte + 2 for byte in content), 1] + [0] * (63 - len(content))
    tokens = tensors["token_embedding.weight"][ids] + tensors["positional_embedding"]
    options = {"activation": torch.nn.GELU("tanh"), "layer_norm_eps": 1e-6, "norm_first": True}
    layer = torch.nn.TransformerEncoderLayer(64, text_tower.HEAD_COUNT, 128, 0, **options)
    names = {"self_attn": "attn", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj"}
    names |= {"norm1": "ln_1", "norm2": "ln_2"}
    for index in range(text_tower.DEPTH):
        for key, parameter in layer.state_dict().items():
            module, _, rest = key.partition(".")
            parameter.copy_(tensors[f"transformer.resblocks.{index}.{names[module]}.{rest}"])
        tokens = layer(tokens).detach()
    token = functional.layer_norm(
        tokens[-1], [64], tensors["ln_final.weight"], tensors["ln_final.bias"]
    )
    token = tensors["text_projection.weight"] @ token + tensors["text_projection.bias"]
    return (token / token.norm()).numpy()


def test_embeddings_match_a_float32_reference_for_any_text(tensors):
    contents = {
        "a photo of a cat": b"a photo of a cat",
        " Pickup_TRUCK\t\n(T-Shirt) ": b"pickup truck tshirt",
        "CAFE\u0301 猫 🐈": "café 猫 🐈".encode(),
        "latin-1 \udce9\0": b"latin1 \0",
        "<eos>": b"eos",
        "": b"",
        "xy" * 10_000: b"xy" * 31 + b"x",
    }
    actual = embed(*contents)
    expected = np.stack([compute_reference(tensors, content) for content in contents.values()])
    assert actual.dtype == np.float32 and np.allclose(np.linalg.norm(actual, axis=1), 1)
    distances = np.linalg.norm(actual[:, None] - expected, axis=2)
    assert np.array_equal(distances < 0.06, np.eye(len(contents)))


def test_only_the_tower_and_the_necessary_blocks_are_downloaded(hub, tensors):
    embed("cat")
    tower_bytes = sum(value.nbytes for key, value in tensors.items() if "token" not in key)
    expected = tower_bytes + len(hub.files[text_tower.TOKENIZER]) + 2 * BLOCK_BYTES
    header_bytes = 8 + int.from_bytes(hub.files[text_tower.CHECKPOINT][:8], "little")
    assert hub.sent_bytes == expected + 2 * header_bytes
    hub.sent_bytes = 0
    embed("cat 7")
    assert hub.sent_bytes == header_bytes + BLOCK_BYTES


def test_an_embedding_depends_on_its_text_alone_and_is_cached(hub, empty_feature_cache):
    cat, dog = embed("cat", "dog")
    shutil.rmtree(empty_feature_cache / "texts")
    hub.requests.clear()
    assert np.array_equal(embed("dog"), [dog]) and np.array_equal(embed("cat", "dog"), [cat, dog])
    shutil.rmtree(constants.HF_ASSETS_CACHE)
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert np.array_equal(embed("Dog", "cat", "dog"), [dog, cat, dog])
    assert (embed().shape, hub.requests) == ((0, 64), [])


def test_offline_fails_only_for_an_uncached_block(monkeypatch):
    embed("cat")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert embed("dog").shape == (1, 64)
    with pytest.raises(WeightsError, match="text tower of .*OFFLINE is set; connect .* once$"):
        embed("猫")


@pytest.mark.parametrize("key", ["token_embedding.weight", "ln_final.bias", "tokenizer"])
def test_a_part_that_differs_from_its_pin_is_rejected(hub, tensors, key):
    filename, original = text_tower.TOKENIZER, b"version"
    if key != "tokenizer":
        filename, original = text_tower.CHECKPOINT, tensors[key].tobytes()[:16]
    hub.files[filename] = hub.files[filename].replace(original, original[::-1])
    with pytest.raises(WeightsError, match="does not have the SHA-256"):
        embed("cat")


def test_damaged_files_are_downloaded_again_despite_faults(hub, empty_feature_cache):
    expected = embed("cat")
    directory = weights.get_assets_directory(SIGLIP2_BASE)
    for path in (*directory.glob("*.safetensors"), *directory.glob("*/*.bin")):
        path.write_bytes(path.read_bytes()[:-4])
    next(empty_feature_cache.glob("texts/*/*.shard")).write_bytes(b"")
    hub.faults["GET"] = itertools.cycle([503, "truncate", None])
    assert np.array_equal(embed("cat"), expected)


def test_a_download_resumes_in_the_tower_s_second_range(hub):
    hub.faults["GET"] = itertools.chain([None] * 3, ["truncate"], itertools.repeat(503))
    with pytest.raises(HfHubHTTPError, match="503"):
        text_weights.resolve_text_tower(SIGLIP2_BASE)
    hub.faults["GET"], hub.sent_bytes = iter(()), 0
    assert text_weights.resolve_text_tower(SIGLIP2_BASE).stat().st_size > 2 * hub.sent_bytes


def test_which_backbones_have_a_text_tower():
    assert has_text_tower(f"timm/{SIGLIP2_BASE}") and not has_text_tower(DINOV2_SMALL)
    with pytest.raises(WeightsError, match="has no text tower"):
        embed_texts(["cat"], DINOV2_SMALL)
    digests = set(BUILT_IN_PIN.block_digests_path.read_text().split())
    assert len(digests) * BUILT_IN_PIN.block_row_count == 256_000


def test_embedding_imports_no_torch(hub):
    script = f"""import sys
from pathlib import PosixPath, WindowsPath
from coteach.features.text import embed_texts
from coteach.models.text_weights import TEXT_PINS, TextPin
from coteach.models.weights import PINS, Pin
PINS["a"] = {weights.PINS[SIGLIP2_BASE]!r}
TEXT_PINS["a"] = {text_weights.TEXT_PINS[SIGLIP2_BASE]!r}
print(embed_texts(["cat"], "a").shape, "torch" in sys.modules)"""
    names = ("HF_HUB_CACHE", "HF_ASSETS_CACHE")
    environment = os.environ | {name: getattr(constants, name) for name in names}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "(1, 64) False\n"
