"""A student beside the same network on other labels, and beside other ways to train it.

Every arm has the same schedule and the same held-out tenth, and is scored on the clean test split.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

import coteach
from benchmarks import peer
from benchmarks.common import Column, Stopwatch, parse_column, print_table
from coteach.auditing.arrays import encode_one_hot
from coteach.config.runtime import resolve_runtime
from coteach.data.listing import ReadOptions
from coteach.data.sources import read_sources, unpack_embedded
from coteach.methods.auto import Auto
from coteach.methods.base import Step
from coteach.methods.distillation import Distillation
from coteach.methods.two_stage import Nested, NestedCoteaching
from coteach.pipeline.analyse import analyse_images
from coteach.pipeline.distill import build_student_job
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.prepare import prepare_data
from coteach.pipeline.read import read_data
from coteach.pipeline.student import add_teacher_targets
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FineTuneMode
from coteach.training.store import Store

NESTED = {"channels": 256}
# With batch norm frozen, a student diverges at the default of half the first stage's rate.
STAGES = NESTED | {"stage2_learning_rate": 3e-5}


class Plain(Distillation):
    feature_weight = 0


class NestedPlain(Plain):
    regulariser = "nested"


class NestedStudent(Distillation):
    regulariser = "nested"


class MixedStudent(Distillation):
    def compute_loss(self, step: Step) -> Tensor:
        share, count = float(torch.distributions.Beta(0.3, 0.3).sample()), self.task.class_count
        pixels, targets, features = (
            values.float().lerp(values.float().roll(1, 0), share)
            for values in (
                step.inputs,
                self.compute_targets(step),
                self.task.features[step.indices],
            )
        )
        outputs = step.networks[0](pixels)
        loss = cross_entropy(outputs[:, :count], targets)
        return loss + self.feature_weight * mse_loss(outputs[:, count:], features)


def use_students_schedule(method: type) -> type:
    return type(method.__name__, (method,), {"get_defaults": Distillation.get_defaults})


# By name: the targets, the method and its settings.
ARMS: dict[str, tuple[str, type, dict[str, object]]] = {
    "student": ("posterior", Distillation, {}),
    "clean": ("clean", Plain, {}),
    "cleanlab": ("cleanlab", Plain, {}),
    "no-features": ("posterior", Plain, {}),
    "mixup": ("posterior", MixedStudent, {}),
    "flip": ("posterior", Distillation, {"flip": True}),
    "larger": ("posterior", Distillation, {"backbone": "mobilenetv3_large_100.ra_in1k"}),
    "nested": ("posterior", NestedStudent, NESTED),
    "both-stages": ("posterior", use_students_schedule(Auto), STAGES),
    "given": ("given", Plain, {}),
    "given-nested": ("given", use_students_schedule(Nested), NESTED),
    "given-both-stages": ("given", use_students_schedule(NestedCoteaching), STAGES),
    "half": ("half", Distillation, {}),  # without half of the images
}


class Case:
    def __init__(self, column: Column, teacher: coteach.Run, overrides: dict[str, str]) -> None:
        predictor = Predictor(teacher.directory, teacher.record)
        job = build_student_job(predictor, None, None, False, None, overrides)
        self.settings, self.runtime = job.settings, resolve_runtime()
        prepared = prepare_data(
            read_data(job.data, ReadOptions.from_settings(job.settings)), job.settings
        )
        self.analysis = analyse_images(prepared, job.settings, self.runtime, None, job.origin)
        train, auditor = self.analysis.dataset.train, self.analysis.auditor
        labels = Labels(
            len(teacher.classes),
            train.labels,
            train.labels[:0],
            auditor.groups_,
            train.trusted,
            auditor,
        )
        self.labels = add_teacher_targets(labels, self.analysis.embedding, None)
        key = column.read("train", "clean").train
        by_source = {
            (s.path, s.start): label for s, label in zip(key.sources, key.labels, strict=True)
        }
        self.true = np.array([by_source[s.path, s.start] for s in train.sources])
        self.test = column.read("test", "clean").train

    def select_labels(self, targets: str) -> tuple[Labels, np.ndarray]:
        """Also returns which rows are trained on."""
        labels, is_kept = self.labels, np.ones(len(self.true), bool)
        if targets == "half":
            is_kept = np.random.default_rng(0).random(len(is_kept)) < 0.5
        if targets == "cleanlab":
            features = self.analysis.embedding.features["train"]
            features = peer.normalise_features(features, features.mean(0, dtype=np.float32))
            issues = peer.fit_models(features, labels.training, 0)[1].get_label_issues()
            is_kept = ~issues["is_label_issue"].to_numpy()
        teacher, given = labels.teacher, self.true if targets == "clean" else labels.training
        if targets not in {"posterior", "half"}:
            teacher = teacher._replace(posterior=encode_one_hot(given, labels.class_count))
        teacher = type(teacher)(*(values[is_kept] for values in teacher))
        arrays = {"groups": labels.groups[is_kept], "trusted": labels.trusted[is_kept]}
        return replace(labels, training=given[is_kept], teacher=teacher, **arrays), is_kept

    def score_arm(self, targets: str, method: type, overrides: dict[str, object]) -> list[object]:
        labels, is_kept = self.select_labels(targets)
        settings = replace(self.settings, **overrides)
        if targets == "cleanlab":  # It gets as many steps on its fewer images.
            settings = replace(settings, schedule_scale=1 / is_kept.mean())
        sources = [self.analysis.dataset.train.sources[row] for row in np.flatnonzero(is_kept)]
        with tempfile.TemporaryDirectory() as directory, Stopwatch() as stopwatch:
            unpacked = unpack_embedded(sources, Path(directory, "images"))
            mode = FineTuneMode(unpacked, settings, self.runtime)
            model = fit_networks(mode, labels, settings, Store(), method).model
        pixels = np.stack(list(map(mode.preprocessing, read_sources(self.test.sources))))
        with torch.inference_mode():
            predicted = torch.cat([model(part) for part in torch.from_numpy(pixels).split(32)])
        accuracy = 100 * np.mean(predicted.argmax(1).numpy() == self.test.labels)
        return [accuracy, model.k_star, round(stopwatch.seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", help="such as clothing:lookalike")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=["student", "clean", "cleanlab"])
    parser.add_argument("--teacher", type=Path, help="a default run on the case; else one is made")
    parser.add_argument("--set", nargs="*", default=[], metavar="SETTING=VALUE")
    arguments = parser.parse_args()
    column = parse_column(arguments.case)
    case = Case(
        column,
        column.load_run(arguments.teacher),
        dict(text.split("=", 1) for text in arguments.set),
    )
    rows = ([name, *case.score_arm(*ARMS[name])] for name in arguments.arms)
    print_table([str(column), "Accuracy", "k*", "Seconds"], rows)


if __name__ == "__main__":
    main()
