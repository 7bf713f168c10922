"""The default method with each of its parts removed in turn. `--audit` takes the audit's numbers
instead, over a range of cases and with no training."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.audit_cases import DEVELOPMENT
from benchmarks.common import parse_column, print_table
from benchmarks.on_features import Arrays, load_arrays, run_trial
from benchmarks.scoring import average_scores
from coteach import LabelAuditor
from coteach.auditing.config import AuditConfig
from coteach.methods import Auto, two_stage
from coteach.methods.base import Step

SEED_COUNT = 2
COLUMNS = [
    *("cifar10n-5000:worst", "cifar10n:aggregate", "cifar100:noisy"),
    *("clothing:uniform", "clothing:lookalike"),
]


class AutoOnGivenLabels(Auto):
    def compute_targets(self, step: Step) -> torch.Tensor:
        return self.get_one_hot_labels()[step.indices]


class AutoWithoutSmoothing(Auto):
    label_smoothing = 0


class AutoDroppingRejected(Auto):
    compute_stage2_loss = two_stage.CeCoteaching.compute_stage2_loss


class AutoWithoutStage2(Auto):
    phases = two_stage.CrossEntropy.phases


AUDIT_CASES = {
    "Heavy": [
        "clothing uniform",
        "clothing lookalike",
        "cifar100 4,000, noisy",
        "cifar10n 1,000, worst",
    ],
    "Light, weak": [
        "cifar10h person, 84 pixels",
        "cifar10n aggregate, 84 pixels",
        "five grades, 5%",
    ],
    "By image": ["clothing 1,500, depends on the image", "digits' pixels, depends on the image"],
    "10,000 rows": ["cifar10h person"],
    "Few": ["400 ships, 10 birds, draw 0", "400 cats, 10 dogs, draw 3", "clothing 500, 20%"],
    "Copies": ["clips noisy, `output`", "… turned by 90° too"],
    "Clean": ["five kinds of people, clean", "five grades, clean"],
}
AUDIT_ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the ridge's share": {"classifier_shares": (0, 0.67, 0.33)},
    "the discriminant's": {"classifier_shares": (0.8, 0, 0.2)},
    "the vote's": {"classifier_shares": (0.65, 0.35, 0)},
    "half the landmarks": {"landmark_count": 512},
    "nine tenths of the ridge's penalty": {"ridge_penalty": 0.07},
    "nine tenths of the scores' floor": {"score_floor": 0.003},
    "the neighbours' residuals": {"residual_share": 0},
    "the vote's weighting": {"vote_temperature": 99},
    "nine tenths of the covariance's shrinkage": {"covariance_shrinkage": 0.015},
    "a third of the sharpness": {"sharpness": 2.6},
    "its growth on few rows": {"sharpness_rows": 0},
    "its strength": {"sharpness_strength": 0},
    "the dependent hypothesis": {"instance_dependence": 0},
    "its margin slope": {"max_margin_slope": 0},
    "class similarity in the prior": {"max_similarity_weight": 0},
    "refitting": {"refit_count": 0},
    "refitting until convergence": {"extra_refit_count": 0},
    "the overlap discount": {"overlap_discount": 0},
    "the plain hypothesis's least weight": {"min_plain_weight": 0},
    "class reliability": {"max_ambiguity": 99},
    "the gap around copies": {"copy_gap": 1},
    "scenes": {"scene_agreement": 1.01},
}
# Keyword arguments of `run_trial`.
ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the posterior as target": {"method": AutoOnGivenLabels},
    "refitting until convergence": {"config": AuditConfig(extra_refit_count=0)},
    "label smoothing": {"method": AutoWithoutSmoothing},
    "feature jitter": {"jitter": 0},
    "keeping the rejected in stage 2": {"method": AutoDroppingRejected},
    "stage 2": {"method": AutoWithoutStage2},
}


def measure_audit_rows() -> Iterator[list[object]]:
    cases = {kind: [DEVELOPMENT[name]() for name in names] for kind, names in AUDIT_CASES.items()}

    def score_audit(data: Arrays, config: AuditConfig) -> list[float]:
        auditor, is_wrong = (
            LabelAuditor(config).fit(data.features, data.labels),
            data.labels != data.true_labels,
        )
        if not is_wrong.any():
            return [auditor.suspect_.mean()]
        return [
            f1_score(is_wrong, auditor.suspect_),
            average_precision_score(is_wrong, auditor.p_wrong_),
        ]

    for name, changes in AUDIT_ABLATIONS.items():
        config = AuditConfig(**changes)
        means = (
            np.mean([score_audit(data, config) for data in part], 0) for part in cases.values()
        )
        yield [name, *(" / ".join(f"{100 * value:.1f}" for value in mean) for mean in means)]


def measure_training_rows(specs: list[str]) -> Iterator[list[object]]:
    for name, options in ABLATIONS.items():
        scores = [
            average_scores([run_trial(data, seed, **options) for seed in range(SEED_COUNT)])
            for data in map(load_arrays, map(parse_column, specs))
        ]
        yield [name, *(s["accuracy"] for s in scores)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("columns", nargs="*", default=COLUMNS, metavar="SET:COLUMN")
    parser.add_argument("--audit", action="store_true")
    arguments = parser.parse_args()
    if arguments.audit:
        print_table(["Without (F1 / AP; flagged if clean)", *AUDIT_CASES], measure_audit_rows())
    else:
        print_table(
            ["Without (accuracy)", *arguments.columns], measure_training_rows(arguments.columns)
        )
