"""Real images on which a converted model is checked against its original."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from coteach.data.images import Preprocessing


def load_probe_images(size: int) -> np.ndarray:
    """Return four views of the two photographs that scikit-learn ships."""
    package = find_spec("sklearn")
    assert package is not None and package.origin is not None
    paths = sorted(Path(package.origin).parent.glob("datasets/images/*.jpg"))
    views = Preprocessing(size), Preprocessing(size, 2 * size)
    return np.stack([view(path.read_bytes()) for path in paths for view in views])
