"""The class names as vectors in the space of the features."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from coteach.config.readouts import OUTPUT
from coteach.config.settings import Settings
from coteach.config.validation import parse_list
from coteach.data.labels import ClassMatcher
from coteach.errors import (
    UsageError,
    WeightsError,
    build_unknown_name_error,
    format_parameter,
    quote_name,
)
from coteach.features.extractor import Extractor
from coteach.features.plan import FeaturePlan
from coteach.features.text import embed_texts, has_text_tower
from coteach.progress import logger

PROMPT = "a photo of a {}"
MAX_NAME_COUNT = 1000  # A name costs half as much as an image in the large backbone.


class ClassNames(NamedTuple):
    backbone: str  # in whose output the vectors lie
    vectors: dict[str, np.ndarray]  # by class

    def build_matrix(self, classes: Sequence[str], extractor: Extractor) -> np.ndarray | None:
        """Returns (classes, feature width), with zeros for a class that has no vector; or None if
        the features lack the backbone's output."""
        if not (columns := find_output_columns(extractor, self.backbone)):
            return None
        matrix = np.zeros((len(classes), extractor.width), np.float32)
        for row, name in zip(matrix, classes, strict=True):
            if (vector := self.vectors.get(name)) is not None:
                row[columns] = vector
        return matrix


def find_output_columns(extractor: Extractor, backbone: str) -> slice | None:
    """The features that are the output of `backbone`."""
    small, large = extractor.backbone, extractor.large_backbone
    if large and large.name == backbone:
        return slice(small.width, extractor.width)
    has_output = small.name == backbone and small.readouts[0] == OUTPUT
    return slice(0, small.readout_width) if has_output else None


def embed_class_names(
    classes: Sequence[str], descriptions: Mapping[str, str], draft: FeaturePlan
) -> ClassNames | None:
    """Returns None unless a backbone has a text tower. A phrase without a letter is left out."""
    phrases = {name: descriptions.get(name) or _split_words(name) for name in classes}
    phrases = {name: phrase for name, phrase in phrases.items() if any(map(str.isalpha, phrase))}
    backbones = list(filter(has_text_tower, draft.list_backbones()))
    if not (2 <= len(phrases) <= MAX_NAME_COUNT and backbones and draft.pretrained):
        if descriptions:
            logger.warning(
                f"This run uses no class names, so {format_parameter('class_description')} "
                "has no effect."
            )
        return None
    try:
        vectors = embed_texts([PROMPT.format(phrase) for phrase in phrases.values()], backbones[-1])
    except WeightsError as error:
        logger.warning(f"Going on without the class names: {error}.")
        return None
    return ClassNames(backbones[-1], dict(zip(phrases, vectors, strict=True)))


def parse_descriptions(
    settings: Settings, classes: Sequence[str], renames: Mapping[str, str]
) -> dict[str, str]:
    """Returns the phrases by class. A class's name may hold a colon, and a phrase may not. A class
    that a review has renamed is still known, and its new name replaces the phrase."""
    descriptions, matcher = {}, ClassMatcher([*classes, *renames])
    for item in parse_list(settings.class_description or ""):
        name, _, phrase = item.rpartition(":")
        if not (name and phrase.strip()):
            raise UsageError(
                f"{format_parameter('class_description')} must be like NAME:PHRASE, not "
                f"{quote_name(item)}; "
                "put an item that has a comma in double quotes"
            )
        if not (found := matcher.find_class(name)):
            raise build_unknown_name_error("class", name, matcher.classes)
        descriptions[found] = phrase.strip()
    return descriptions


def _split_words(name: str) -> str:
    """The text tower drops punctuation, which suits `T-Shirt` but not `golden-retriever`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\w\w)[-/.,]", " ", name)
