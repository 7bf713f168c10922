"""Finds a run's images by an example, by words, or on a map. It reads no image."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from coteach.auditing.layout import Layout, compute_layout
from coteach.auditing.search import Matches, SearchIndex
from coteach.errors import CoteachError
from coteach.storage.findings import Findings
from coteach.storage.search_index import read_search_index

# From a backbone's name to its text tower. Loading one needs a layer that the page does not import.
EncoderLoader = Callable[[str], Callable[[str], np.ndarray]]
PROMPT = "a photo of {}"


class Finder:
    """Its methods may run on several threads."""

    def __init__(
        self, directory: Path, findings: Findings, load_encoder: EncoderLoader | None
    ) -> None:
        self.directory, self.findings, self._load_encoder = directory, findings, load_encoder
        self._encoder: Callable[[str], np.ndarray] | None = None
        self._encoder_lock = threading.Lock()

    @functools.cached_property
    def index(self) -> SearchIndex:
        return read_search_index(self.directory, self.findings)

    @functools.cached_property
    def layout(self) -> Layout:
        return self.index.layout or compute_layout(self.index.vectors)

    def find_similar(self, row: int, count: int) -> Matches:
        """The first match is `row` itself."""
        rows, scores = self.index.find_matches(self.index.vectors[row], count)
        is_other = rows != row
        return Matches(np.r_[row, rows[is_other]][:count], np.r_[1, scores[is_other]][:count])

    def search_text(self, text: str, count: int) -> Matches:
        if not any(map(str.isalnum, text)):
            raise CoteachError("the search text must have a word")
        embed_text = self.get_encoder()
        assert self.index.text is not None
        return self.index.text.find_matches(embed_text(PROMPT.format(text)), count)

    def get_encoder(self) -> Callable[[str], np.ndarray]:
        if not (self.index.text and self._load_encoder):
            raise CoteachError(
                "searching by words needs SigLIP 2's features, which this run has not stored; "
                "train or audit again with the default quality and backbone"
            )
        with self._encoder_lock:
            self._encoder = self._encoder or self._load_encoder(self.index.text.backbone)
            return self._encoder
