"""Train accurate image classifiers on labels that cannot be trusted, and find the wrong ones."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from coteach.errors import quote_name
from coteach.version import __version__ as __version__

# ONNX Runtime would otherwise send usage events to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Idle threads of torch, numpy and scipy would spin, on cores that other processes need. These
# libraries read the variables when they are first imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "8")

if TYPE_CHECKING:
    from coteach.api.audit import audit as audit
    from coteach.api.compare import compare as compare
    from coteach.api.estimator import CoTeachingClassifier as CoTeachingClassifier
    from coteach.api.inspect import Inspection as Inspection
    from coteach.api.inspect import inspect as inspect
    from coteach.api.predict import Prediction as Prediction
    from coteach.api.run import Run as Run
    from coteach.api.run import load as load
    from coteach.api.search import Match as Match
    from coteach.api.train import train as train
    from coteach.auditing.auditor import LabelAuditor as LabelAuditor
    from coteach.auditing.class_faults import ClassFault as ClassFault
    from coteach.auditing.fitted import SampleScores as SampleScores
    from coteach.auditing.spot_check import SpotCheck as SpotCheck
    from coteach.auditing.tags.auditor import MultiLabelAuditor as MultiLabelAuditor
    from coteach.auditing.tags.auditor import TagScores as TagScores
    from coteach.config.settings import Settings as Settings
    from coteach.errors import CoteachError as CoteachError
    from coteach.models.nested_dropout import NestedDropout as NestedDropout
    from coteach.pipeline.evaluate import Evaluation as Evaluation
    from coteach.report.comparison import Comparison as Comparison
    from coteach.storage.findings import Finding as Finding


# Imported on first use, so that `--help` and `predict` never import torch.
_MODULE_BY_NAME = {
    "ClassFault": "auditing.class_faults",
    "CoTeachingClassifier": "api.estimator",
    "Comparison": "report.comparison",
    "CoteachError": "errors",
    "Evaluation": "pipeline.evaluate",
    "Finding": "storage.findings",
    "Inspection": "api.inspect",
    "LabelAuditor": "auditing.auditor",
    "Match": "api.search",
    "MultiLabelAuditor": "auditing.tags.auditor",
    "TagScores": "auditing.tags.auditor",
    "NestedDropout": "models.nested_dropout",
    "Prediction": "api.predict",
    "Run": "api.run",
    "SampleScores": "auditing.fitted",
    "Settings": "config.settings",
    "SpotCheck": "auditing.spot_check",
    "audit": "api.audit",
    "compare": "api.compare",
    "inspect": "api.inspect",
    "load": "api.run",
    "train": "api.train",
}

if not TYPE_CHECKING:  # A type checker must not see `__getattr__`, or it accepts any name.
    __all__ = list(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'coteach' has no attribute {quote_name(name)}")
        return getattr(importlib.import_module(f"coteach.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
