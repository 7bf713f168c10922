import contextlib
import functools
import gc
import logging
import os
import shutil
import signal

# Before numpy loads: sums depend on the threads, and tests compare weights between processes.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
# As in pyproject.toml, for the commands that tests start.
os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning,error::FutureWarning"

import pytest
from hypothesis import HealthCheck, settings
from support import CLASSES, write_class_directories

pytest.register_assert_rewrite("support.exports", "support.review")

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
gc.set_threshold(200_000)  # As the command line does: a full collection scans all of torch.
# A background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def create_cache(tmp_path_factory):
    """It has no features. All workers share the converted backbones."""
    base, root = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("cache")
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "backbones"
    shared.mkdir(exist_ok=True)
    (root / "backbones").symlink_to(shared)
    return root


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test reads the user's cache or history, or writes into the repository."""
    os.environ["COTEACH_CACHE"] = str(create_cache(tmp_path_factory))
    os.environ["COTEACH_HISTORY"] = str(tmp_path_factory.getbasetemp() / "absent.sqlite")
    with contextlib.chdir(tmp_path_factory.mktemp("session")):
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_exporter_registry():
    """torch's exporter builds the same table of operators for every export, in about a second."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    # pytest captures a logger that does not propagate, which would turn on torch's slow tracing.
    logging.getLogger("torch.__trace").propagate = True
    with pytest.MonkeyPatch.context() as patch:
        cached = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        patch.setattr(ONNXRegistry, "from_torchlib", cached)
        yield


@pytest.fixture
def empty_feature_cache(tmp_path_factory, monkeypatch):
    """For a test that counts computed features."""
    monkeypatch.setenv("COTEACH_CACHE", str(root := create_cache(tmp_path_factory)))
    return root


@pytest.fixture(autouse=True)
def working_directory(tmp_path_factory, monkeypatch):
    """Tests share images, so each needs a project of its own for its decisions."""
    monkeypatch.chdir(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a small real transformer, from a local weights file."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "test_vit.safetensors"
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), path)
    return {"backbone": str(path), "image_size": 32}


@pytest.fixture(scope="session")
def finetune():
    """Settings for fine-tuning a small network that has batch norm."""
    return {
        "finetune": True,
        "backbone": "test_resnet",
        "pretrained": False,
        "image_size": 32,
        "audit": False,
        "method": "nested-coteaching",
        "forget_rate": 0.2,
        "precision": "float32",
        "channels": 16,
        "epochs": 3,
        "learning_rate": 0.01,
    }


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "photos"
    write_class_directories(root)
    return root


@pytest.fixture(scope="module")
def few_photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "photos"
    write_class_directories(root, 20)
    return root


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Images that a test may change, inside its project."""
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "data", per_class=12)
    return tmp_path / "data"


@pytest.fixture(scope="session")
def planted(photos):
    """The images of `photos` that are in the wrong directory."""
    return {
        f"{path.parent.name}/{path.name}"
        for path in photos.glob("*/*.png")
        if CLASSES[int(path.name[0])] != path.parent.name
    }


@pytest.fixture(scope="session")
def clean_photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "clean"
    write_class_directories(root, per_class=10, wrong_every=0, first_seed=1000)
    return root


@pytest.fixture(scope="session")
def finished_run(photos, tiny, tmp_path_factory):
    import coteach

    with contextlib.chdir(tmp_path_factory.mktemp("runs")):  # A project with no decisions.
        return coteach.train(photos, "run", **tiny).directory


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(finished_run, tmp_path / "run")
