"""Embeddings of texts, in the space of a backbone's `output` readout. They are cached by text."""

import itertools
import string
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from coteach import cache, progress
from coteach.errors import WeightsError
from coteach.features.cache import FeatureShards
from coteach.inference.engines import create_session
from coteach.models import text_weights
from coteach.models.weights import translate_errors
from coteach.parallel import count_compute_threads, map_ordered

TEXT_VERSION = 1  # Increment when the tokenisation or the tower's output changes.
CONTEXT_LENGTH = 64  # tokens, including the end-of-sequence token and the padding
PADDING_ID = 0
SHARD_TEXT_COUNT = 64


def has_text_tower(backbone: str) -> bool:
    return backbone.removeprefix("timm/") in text_weights.TEXT_PINS


def embed_texts(texts: Sequence[str], backbone: str) -> np.ndarray:
    """Return a float32 unit vector for each text, truncated to `CONTEXT_LENGTH` tokens.

    Cached texts need no network, tokenizer or tower. Raises WeightsError if `backbone` has no text
    tower, or if a part of it that the other texts need cannot be obtained.
    """
    if not has_text_tower(backbone):
        raise WeightsError(f"the backbone {backbone} has no text tower")
    pin = text_weights.TEXT_PINS[name := backbone.removeprefix("timm/")]
    shards = FeatureShards(f"{TEXT_VERSION} {pin.tower_sha256}", pin.width, "texts")
    texts = [canonicalise_text(text) for text in texts]
    keys = [cache.compute_digest(text.encode()) for text in texts]
    found: dict[bytes, np.ndarray] = {}
    for shard_keys, rows in shards.find_features(set(keys)):
        found.update(zip(shard_keys, rows, strict=True))
    if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in found}:
        computed = zip(missing, _compute_embeddings(list(missing.values()), name), strict=True)
        for batch in map(dict, itertools.batched(computed, SHARD_TEXT_COUNT)):
            shards.add_shard(list(batch), np.stack(list(batch.values())))
            found |= batch
    embeddings = np.array([found[key] for key in keys], np.float32).reshape(-1, pin.width)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def canonicalise_text(text: str) -> str:
    """The checkpoint's `canonicalize` cleaning: lower case, underscores as spaces, and no ASCII
    punctuation. This also composes accents, which macOS decomposes in file names, and drops lone
    surrogates."""
    text = unicodedata.normalize("NFC", text.encode(errors="ignore").decode())
    text = text.replace("_", " ").translate(str.maketrans("", "", string.punctuation))
    return " ".join(text.lower().split())


class TextEncoder:
    """A loaded text tower, for `thread_count` threads in each call."""

    def __init__(self, backbone: str, thread_count: int | None = None) -> None:
        from tokenizers import Tokenizer

        from coteach.models.text_tower import build_text_graph

        self.name = name = backbone.removeprefix("timm/")
        with translate_errors(f"cannot load the text tower of {name}"):
            self._tokenizer = Tokenizer.from_file(text_weights.resolve_tokenizer(name)).compile()
            tower_path = text_weights.resolve_text_tower(name)
        graph = build_text_graph(tower_path, text_weights.TEXT_PINS[name].head_count)
        self._session = create_session(graph, thread_count or count_compute_threads())

    def embed_text(self, text: str) -> np.ndarray:
        """Nothing is cached, so a query leaves no trace."""
        return self.embed_tokens(next(self.load_tokens([canonicalise_text(text)]))).astype("f")

    def load_tokens(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Return the token embeddings of each canonical text."""
        from tokenizers import Truncation

        token_ids = np.full((len(texts), CONTEXT_LENGTH), PADDING_ID)
        for row, text in zip(token_ids, texts, strict=True):
            # Truncation keeps the end-of-sequence token.
            ids = self._tokenizer.encode(text, truncation=Truncation(CONTEXT_LENGTH)).ids
            row[: len(ids)] = ids
        distinct_ids = np.unique(token_ids)
        with translate_errors(f"cannot load the text tower of {self.name}"):
            rows = text_weights.load_token_embeddings(self.name, distinct_ids)
        return (rows[np.searchsorted(distinct_ids, ids)] for ids in token_ids)

    def embed_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Return a unit vector in the cache's float16, so that cold and warm calls are equal."""
        from coteach.models.text_tower import INPUT_NAME

        embedding = self._session.run(None, {INPUT_NAME: tokens[None]})[0][0]
        return np.asarray(embedding / np.linalg.norm(embedding), np.float16)


def _compute_embeddings(texts: Sequence[str], name: str) -> Iterator[np.ndarray]:
    thread_count = count_compute_threads()
    encoder = TextEncoder(name, max(1, thread_count // len(texts)))
    tokens = encoder.load_tokens(texts)
    with progress.show_bar("Reading the class names", len(texts)) as advance:
        for embedding in map_ordered(encoder.embed_tokens, tokens, thread_count=thread_count):
            advance(1)
            yield embedding
