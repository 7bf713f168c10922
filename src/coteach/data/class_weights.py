"""The setting `class_weight`, as a number for each class."""

import math

import numpy as np

from coteach.config.validation import parse_list
from coteach.data.dataset import Dataset
from coteach.data.labels import ClassMatcher
from coteach.errors import CoteachError, build_unknown_name_error, format_parameter, quote_name


def parse_class_weights(spec: str | None, dataset: Dataset) -> np.ndarray | None:
    if not spec:
        return None
    classes, labels = dataset.classes, dataset.train.labels
    if spec == "balanced":
        counts = np.bincount(labels[labels >= 0], minlength=len(classes)).clip(1)
        return np.asarray(counts.mean() / counts)
    weights, find_class = np.ones(len(classes)), ClassMatcher(classes).find_class
    for item in parse_list(spec):
        name, _, value = item.rpartition(":")
        try:
            weight = float(value)
        except ValueError:
            weight = math.nan
        if not name or not 0 <= weight < math.inf:
            raise CoteachError(
                f"{format_parameter('class_weight')} must be balanced or like crack:5, not "
                f"{quote_name(item)}"
            )
        if not (found := find_class(name)):
            raise build_unknown_name_error("class", name, classes)
        weights[classes.index(found)] = weight
    return weights
