"""The agreement of a run's three forms: `predict`, the ONNX export and the torch module."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image


def assert_outputs_agree(run, module, image_directory, export_path):
    """Returns the number of images that were compared."""
    predictions = run.predict(image_directory)
    pixels = np.stack([Image.open(p.image) for p in predictions])
    session = onnxruntime.InferenceSession(run.export(export_path))
    (exported,) = session.run(None, {"pixels": pixels})
    assert exported.max(1) == pytest.approx([p.confidence for p in predictions], abs=1e-3)
    differences = np.abs(module(torch.from_numpy(pixels)).detach().numpy() - exported)
    assert np.quantile(differences, 0.9) < 0.02  # The graph is in int8.
    return len(pixels)
