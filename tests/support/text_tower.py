"""A tiny random text tower and its tokenizer, pinned and published on the mock hub."""

import hashlib
import json

import numpy as np
import safetensors.numpy

from coteach.config.settings import SIGLIP2_BASE
from coteach.models import text_weights, weights
from support.hub_server import COMMIT

CHECKPOINT = f"owner/text/{weights.OPEN_CLIP_FILENAME}"
TOKENIZER = f"owner/text/{text_weights.TOKENIZER_FILENAME}"
VOCABULARY = ["<pad>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256))]
DEPTH, HEAD_COUNT, BLOCK_ROW_COUNT = 2, 2, 32


def publish_text_tower(hub, monkeypatch, directory, backbone=SIGLIP2_BASE, width=64):
    """Give `backbone`, which may be a local file, a text tower on `hub`, and return its tensors.

    `hub` comes from `support.hub_server.serve_hub`. Each UTF-8 byte is a token, whose id is the
    byte plus 2. The default `width` is that of the `tiny` fixture.
    """
    tensors = _create_tensors(width)
    checkpoint = {f"text.{key}": value for key, value in tensors.items()}
    hub.files[CHECKPOINT] = safetensors.numpy.save(
        checkpoint | {"visual.a": np.zeros(50_000, "f4")}
    )
    hub.files[TOKENIZER] = _format_tokenizer().encode()
    table = tensors[text_weights.TABLE_KEY]
    blocks = np.split(table, range(BLOCK_ROW_COUNT, len(table), BLOCK_ROW_COUNT))
    digests_path = directory / "vocabulary.sha256"
    digests_path.write_text("\n".join(_compute_sha256(block.tobytes()) for block in blocks))
    pin = text_weights.TextPin(
        _compute_tower_digest(tensors),
        _compute_sha256(hub.files[TOKENIZER]),
        digests_path,
        BLOCK_ROW_COUNT,
        width,
        HEAD_COUNT,
    )
    monkeypatch.setitem(weights.PINS, backbone, weights.Pin(COMMIT, "0" * 64, "owner/text"))
    monkeypatch.setitem(text_weights.TEXT_PINS, backbone, pin)
    return tensors


def _create_tensors(width):
    layers = {"ln_final.": (width,), "text_projection.": (width, width)}
    for index in range(DEPTH):
        block = {
            "ln_1.": (width,),
            "ln_2.": (width,),
            "attn.in_proj_": (3 * width, width),
            "attn.out_proj.": (width, width),
            "mlp.c_fc.": (2 * width, width),
            "mlp.c_proj.": (width, 2 * width),
        }
        layers |= {f"transformer.resblocks.{index}.{key}": shape for key, shape in block.items()}
    sample = np.random.default_rng(0).normal
    tensors = {
        text_weights.TABLE_KEY: sample(size=(len(VOCABULARY), width)),
        "positional_embedding": sample(0, 0.3, (64, width)),
    }
    for prefix, shape in layers.items():
        mean, deviation = (1, 0.1) if len(shape) == 1 else (0, 1.5 * shape[1] ** -0.5)
        tensors[f"{prefix}weight"] = sample(mean, deviation, shape)
        tensors[f"{prefix}bias"] = sample(0, 0.1, shape[0])
    return {key: value.astype(np.float32) for key, value in sorted(tensors.items())}


def _format_tokenizer():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    sequence = [
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "<eos>", "type_id": 0}},
    ]
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": 1, "content": "<eos>", "special": True, **flags}],
            "post_processor": {
                "type": "TemplateProcessing",
                "single": sequence,
                "pair": [*sequence, {"Sequence": {"id": "B", "type_id": 1}}],
                "special_tokens": {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}},
            },
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "vocab": {token: index for index, token in enumerate(VOCABULARY)},
                "merges": [],
            },
        }
    )


def _compute_tower_digest(tensors):
    header, data = {}, b""
    for key, value in tensors.items():
        if key != text_weights.TABLE_KEY:
            offsets = [len(data), len(data) + value.nbytes]
            header[key] = {"dtype": "F32", "shape": value.shape, "data_offsets": offsets}
            data += value.tobytes()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return _compute_sha256(len(encoded).to_bytes(8, "little") + encoded + data)


def _compute_sha256(content):
    return hashlib.sha256(content).hexdigest()
