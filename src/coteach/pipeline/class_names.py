"""The class names as vectors in the space of the features."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from coteach.config.readouts import OUTPUT
from coteach.config.settings import Settings
from coteach.config.validation import parse_list
from coteach.data.labels import ClassMatcher
from coteach.errors import UsageError, WeightsError, build_unknown_name_error, format_parameter
from coteach.features.extractor import Extractor
from coteach.features.plan import FeaturePlan
from coteach.features.text import embed_texts, has_text_tower
from coteach.progress import logger

PROMPT = "a photo of a {}"


class ClassNames(NamedTuple):
    backbone: str  # in whose output the vectors lie
    vectors: dict[str, np.ndarray]  # by class

    def build_matrix(self, classes: Sequence[str], extractor: Extractor) -> np.ndarray | None:
        """Returns (classes, feature width), with zeros for a class that has no vector; or None if
        the features lack the backbone's output."""
        small, large = extractor.backbone, extractor.large_backbone
        if large and large.name == self.backbone:
            offset = small.width
        elif small.name == self.backbone and small.readouts[0] == OUTPUT:
            offset = 0
        else:
            return None
        matrix = np.zeros((len(classes), small.width + (large.width if large else 0)), np.float32)
        for row, name in zip(matrix, classes, strict=True):
            if (vector := self.vectors.get(name)) is not None:
                row[offset : offset + len(vector)] = vector
        return matrix


def embed_class_names(
    classes: Sequence[str], descriptions: Mapping[str, str], draft: FeaturePlan
) -> ClassNames | None:
    """Returns None unless a backbone has a text tower, and two classes have a letter in their name
    or description."""
    phrases = {name: descriptions.get(name) or _split_words(name) for name in classes}
    phrases = {name: phrase for name, phrase in phrases.items() if any(map(str.isalpha, phrase))}
    backbones = list(filter(has_text_tower, draft.list_backbones()))
    if len(phrases) < 2 or not (backbones and draft.pretrained):
        return None
    try:
        vectors = embed_texts([PROMPT.format(phrase) for phrase in phrases.values()], backbones[-1])
    except WeightsError as error:
        logger.warning(f"Going on without the class names: {error}.")
        return None
    return ClassNames(backbones[-1], dict(zip(phrases, vectors, strict=True)))


def parse_descriptions(settings: Settings, matcher: ClassMatcher) -> dict[str, str]:
    """Returns the phrases by class. A class's name may hold a colon, and a phrase may not."""
    descriptions = {}
    for item in parse_list(settings.class_description or ""):
        name, _, phrase = item.rpartition(":")
        if not (name and phrase.strip()):
            raise UsageError(
                f"{format_parameter('class_description')} must be like NAME:PHRASE, not {item!r}; "
                "put an item that has a comma in double quotes"
            )
        if not (found := matcher.find_class(name)):
            raise build_unknown_name_error("class", name, matcher.classes)
        descriptions[found] = phrase.strip()
    return descriptions


def _split_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
