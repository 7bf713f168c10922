"""The scaling of features."""

import numpy as np
import pytest
import torch
from support import make_blobs

from coteach.auditing.scaling import fit_scaling
from coteach.models.network import Scaler


def test_an_embeddings_rare_large_values_do_not_dominate_their_rows():
    features = np.exp(4 * np.random.default_rng(0).normal(size=(500, 64)).clip(max=2))
    assert fit_scaling(features).deviation == pytest.approx(features.std(0), rel=1e-5)


@pytest.mark.parametrize("width", [8, 80])
def test_the_model_scales_features_as_the_audit_does(width):
    features = make_blobs(width=width)[0] * np.arange(width) + 5
    scaling = fit_scaling(features)
    in_model = Scaler(scaling)(torch.from_numpy(features).float()).numpy()
    assert in_model == pytest.approx(scaling.transform(features), abs=1e-5)


def test_scaling_reads_every_finite_float16_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, 64)
    scaling = fit_scaling(values)
    assert np.array_equal(scaling.transform(values), scaling.transform(values.astype(np.float32)))
