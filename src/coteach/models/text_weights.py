"""The files of a backbone's text tower, downloaded if they are missing or damaged.

The token embedding table is over twice the size of the rest, so only the aligned blocks of rows
that a text needs are downloaded. Each block has a pinned digest, and a request reveals the block
to the host, not the token.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from coteach import progress
from coteach.config.settings import SIGLIP2_BASE
from coteach.models import hub_cache, weights
from coteach.parallel import map_ordered

PREFIX = "text."
TABLE_KEY = "token_embedding.weight"
TOKENIZER_FILENAME = "tokenizer.json"
CONNECTION_COUNT = 8


class TextPin(NamedTuple):
    """The text tower of the OpenCLIP checkpoint that `weights.PINS` names for the same backbone."""

    tower_sha256: str  # of every tensor except the token embedding table
    tokenizer_sha256: str
    block_digests_path: Path  # Line i is the SHA-256 of block i of the table's float32 rows.
    block_row_count: int
    width: int
    head_count: int


TEXT_PINS = {
    SIGLIP2_BASE: TextPin(
        "6b8e42924e7d5146be10c0e58529283a461831259bca7efa3929bf79a24b449e",
        "220c63d496e0c14e63eb656c91e0215e926202e4c74b1f089e09f1920d779b04",
        Path(__file__).with_name("siglip2_vocabulary.sha256"),
        block_row_count=256,
        width=768,
        head_count=12,
    )
}


def resolve_tokenizer(name: str) -> Path:
    repository, revision = str(weights.PINS[name].open_clip_repository), weights.PINS[name].revision
    sha256 = TEXT_PINS[name].tokenizer_sha256
    return weights.resolve_pinned_file(repository, TOKENIZER_FILENAME, revision, sha256)


def resolve_text_tower(name: str) -> Path:
    path = weights.get_assets_directory(name) / "text_tower.safetensors"
    if not hub_cache.is_intact(path, sha256 := TEXT_PINS[name].tower_sha256):
        from coteach.models.checkpoints import download_tensors

        tensors = weights.list_checkpoint_tensors(name, PREFIX)
        del tensors[TABLE_KEY]
        download_tensors(tensors, path, sha256)
    return path


def load_token_embeddings(name: str, token_ids: np.ndarray) -> np.ndarray:
    """Return the rows of the table for the one-dimensional `token_ids`."""
    pin, directory = TEXT_PINS[name], weights.get_assets_directory(name) / "vocabulary"
    digests = pin.block_digests_path.read_text().split()
    block_indices, row_indices = np.divmod(token_ids, pin.block_row_count)
    paths = {index: directory / f"{digests[index]}.bin" for index in set(block_indices.tolist())}
    if missing := {
        i: path for i, path in paths.items() if not hub_cache.is_intact(path, path.stem)
    }:
        _download_blocks(name, missing)
    rows = np.empty((len(token_ids), pin.width), np.float32)
    for index, path in paths.items():
        is_in_block = block_indices == index
        block = np.fromfile(path, "<f4").reshape(-1, pin.width)
        rows[is_in_block] = block[row_indices[is_in_block]]
    return rows


def _download_blocks(name: str, paths: dict[int, Path]) -> None:
    from coteach.models.downloads import download_file

    table = weights.list_checkpoint_tensors(name, PREFIX)[TABLE_KEY]
    block_bytes = table.source.size // table.shape[0] * TEXT_PINS[name].block_row_count

    def download_block(index: int) -> None:
        start = table.source.start + index * block_bytes
        source = table.source._replace(start=start, end=min(start + block_bytes, table.source.end))
        with progress.suppress_messages():  # One bar covers all blocks.
            download_file([source], paths[index], paths[index].stem)

    with progress.show_bar("Downloading the vocabulary", len(paths)) as advance:
        for _ in map_ordered(download_block, sorted(paths), CONNECTION_COUNT, CONNECTION_COUNT):
            advance(1)
