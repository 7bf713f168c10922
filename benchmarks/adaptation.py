"""Adaptation on a trial's sample, with each of its parts changed. Arguments select the columns."""

import contextlib
import functools
import sys
from collections.abc import Callable
from unittest import mock

import numpy as np
from sklearn.metrics import f1_score

from benchmarks.common import END_TO_END, Column, parse_column, print_table
from coteach import LabelAuditor, Settings, progress
from coteach.auditing.selection import correct_labels, measure_gain
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.methods.cross_fitted import CrossFitted
from coteach.pipeline.planning.readouts import choose_readouts
from coteach.pipeline.planning.sample import Sample
from coteach.pipeline.prepare import prepare_data
from coteach.training import adaptation

GIVEN_LABELS = {
    "methods.cross_fitted.CrossFitted.smooth_posterior": CrossFitted.get_one_hot_labels,
}
VARIANTS: dict[str, dict[str, object] | None] = {
    "frozen features alone": None,
    "adapted": {},
    "without Nested Dropout": {"methods.cross_fitted.CrossFitted.regulariser": "none"},
    "on the given labels": GIVEN_LABELS,
}


@functools.cache
def prepare_scoring(data: Column) -> Callable[[bool], str]:
    dataset = prepare_data(data.read("train").listing, Settings(), None, None).dataset
    backbone = load_frozen_backbone(*Settings().get_backbone_and_size())
    drawn = Sample.draw(dataset.listing)
    backbone = backbone.select_readouts(choose_readouts(drawn, backbone, keep_tokens=True)[0])
    sample, labels = drawn.select_test()
    frozen, tokens = (
        extract_features(sample.sources, part, sample.digests).values
        for part in (backbone, backbone.select_tokens())
    )
    mistakes = data.read_labels() != data.read_true_labels()
    by_name = dict(zip(data.read("train").train.names, mistakes, strict=True))
    is_wrong = np.array([by_name[name] for name in sample.names])
    auditor, module = (
        correct_labels(frozen, labels, sample.get_group_ids()).auditor,
        backbone.request.load_module(),
    )

    def score_features(is_adapted: bool) -> str:
        judge, gain = auditor, ""
        if is_adapted:
            adapted = adaptation.adapt_blocks(module, tokens, labels, auditor, backbone.runtime)
            judge = LabelAuditor().fit(np.hstack([frozen, adapted.held_out]), labels)
            gain = f" ({measure_gain(frozen, adapted.held_out, labels, auditor.groups_):.1f})"
        accuracy = np.mean((judge.held_out_predicted_ == labels)[~is_wrong])
        return f"{100 * accuracy:.1f} / {100 * f1_score(is_wrong, judge.suspect_):.1f}{gain}"

    return score_features


def score_variant(data: Column, patches: dict[str, object] | None) -> str:
    with contextlib.ExitStack() as stack:
        for target, value in (patches or {}).items():
            stack.enter_context(mock.patch(f"coteach.{target}", value))
        return prepare_scoring(data)(patches is not None)


if __name__ == "__main__":
    columns = list(map(parse_column, sys.argv[1:] or END_TO_END))
    with progress.suppress_messages():
        print_table(
            ["Held-out accuracy / F1 (gain)", *map(str, columns)],
            (
                [name, *(score_variant(data, patches) for data in columns)]
                for name, patches in VARIANTS.items()
            ),
        )
