"""A sample of a finished run's training images."""

import numpy as np

from coteach.auditing.isolation import select_evenly
from coteach.errors import UnreadableImageError
from coteach.loaders.decoding import Item, decode_item, prefetch_items
from coteach.parallel import map_ordered
from coteach.pipeline.predictor import Predictor
from coteach.storage.findings import Findings
from coteach.storage.locations import find_relocation


def load_training_pixels(predictor: Predictor, max_count: int) -> np.ndarray:
    """Returns inputs of the model, over all its classes. It is empty if the run has no audit, or
    if its images cannot be read."""
    directory, record, shape = predictor.directory, predictor.record, predictor.preprocessing
    if not record.audit:
        return np.empty(0)
    findings = Findings.read(directory, record.classes)
    findings.locate_path = find_relocation(directory, record).locate_path
    rows = findings.select_rows(findings.is_training & ~findings["outlier"], findings["suggested"])

    def load_pixels(item: Item) -> np.ndarray | None:
        try:
            return shape.crop_centre(decode_item(item, shape)[0])
        except UnreadableImageError:
            return None

    sources = sorted(map(findings.get_source, select_evenly(rows, max_count).tolist()))
    images = map_ordered(load_pixels, prefetch_items(sources))
    return np.array([pixels for pixels in images if pixels is not None])
