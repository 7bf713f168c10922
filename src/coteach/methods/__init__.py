"""The methods, by the name that `--method` takes."""

from coteach.config.settings import DISTILL
from coteach.errors import build_unknown_name_error
from coteach.methods import two_stage
from coteach.methods.auto import Auto
from coteach.methods.base import Method
from coteach.methods.coteaching import Coteaching
from coteach.methods.coteaching_plus import CoteachingPlus
from coteach.methods.decoupling import Decoupling
from coteach.methods.distillation import Distillation
from coteach.methods.divide_mix import DivideMix
from coteach.methods.f_correction import FCorrection
from coteach.methods.jo import JointOptimization
from coteach.methods.jocor import JoCoR
from coteach.methods.mlnt import Mlnt
from coteach.methods.pencil import Pencil
from coteach.methods.plc import Plc
from coteach.methods.selfie import Selfie

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "ce": two_stage.CrossEntropy,
    "dropout": two_stage.Dropout,
    "f-correction": FCorrection,
    "decoupling": Decoupling,
    "coteaching": Coteaching,
    "coteaching-plus": CoteachingPlus,
    "jocor": JoCoR,
    "jo": JointOptimization,
    "pencil": Pencil,
    "mlnt": Mlnt,
    "plc": Plc,
    "divide-mix": DivideMix,
    "selfie": Selfie,
    "nested": two_stage.Nested,
    "nested-coteaching": two_stage.NestedCoteaching,
    "ensemble": two_stage.PlainEnsemble,
    "ce-coteaching": two_stage.CeCoteaching,
    "dropout-coteaching": two_stage.DropoutCoteaching,
}


def get_method(name: str) -> type[Method]:
    if name == DISTILL:  # It is no rival: it only fine-tunes, and needs a teacher's features.
        return Distillation
    if name not in METHODS:
        raise build_unknown_name_error("method", name, METHODS)
    return METHODS[name]
