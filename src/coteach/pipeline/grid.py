"""The runs of a comparison, which share their features, audits and first stages."""

import contextlib
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from coteach import distributed, progress
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.folds import select_holdout
from coteach.config.readouts import OUTPUT
from coteach.config.settings import Settings
from coteach.data.dataset import Dataset
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers.table import disambiguate_names
from coteach.data.sources import Source
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file
from coteach.pipeline.audit import audit_labels
from coteach.pipeline.duplicates import find_duplicates
from coteach.pipeline.embed import Embedding, embed_images
from coteach.pipeline.evaluate import Evaluation
from coteach.pipeline.fit import TrainedModel, create_store, fit_model, needs_audit, needs_features
from coteach.pipeline.prepare import PreparedData, prepare_data
from coteach.pipeline.read import Data, read_data, select_evaluation_rows
from coteach.report.comparison import RunResult
from coteach.storage import schema
from coteach.training.store import Store

TEST_SHARE = 0.2
RESULT_FILE = "result.json"
_FEATURE_SETTINGS = [
    *("label_column", "image_column", "group_column", "encoding", "expect_classes", "quality"),
    *("image_directory", "class_depth", "case_sensitive", "history", "readouts", "noise"),
    *("backbone", "pretrained", "finetune", "image_size", "short_edge", "device", "precision"),
    *("group_pattern", "annotator_column", "weight_column", "class_order", "adapt", "cascade"),
]


class GridRunner:
    def __init__(self, data: Data, test: Data | None, output_directory: Path) -> None:
        self.data, self.test, self.output_directory = data, test, output_directory
        self.scored_on = "the test labels"
        self._feature_key: list[Any] = []
        self._embedded: tuple[PreparedData, Embedding] | None = None
        self._leak_masks: dict[bool, np.ndarray] = {}  # by whether features found them
        self._test_sources: set[Source] = set()
        self._auditors: dict[tuple[int, str | None], LabelAuditor] = {}

    def get_result(self, settings: Settings) -> RunResult:
        """The stored result, after training if there is none."""
        prepared, embedding = self._load_data(settings)
        prepared = prepared.inject_noise(settings)
        store = create_store(self.output_directory, prepared.dataset, embedding, settings)
        test = prepared.dataset.splits["test"]
        stage1_directory = self.output_directory / "cells" / _hash_identity(store.stage1_identity)
        directory = stage1_directory / _hash_identity(
            [store.identity, test.names, test.labels.tolist()]
        )
        path = directory / RESULT_FILE
        if not distributed.run_on_rank_zero(path.exists):
            siblings = tuple(sorted(stage1_directory.glob(f"*/{schema.RESULTS}")))
            store = replace(store, directory=directory, stage1_directories=siblings)
            result = self._train_cell(prepared, embedding, settings, store)
            distributed.run_on_rank_zero(lambda: write_file(path, json.dumps(result)))
            (directory / schema.CHECKPOINT).unlink(missing_ok=True)
        stored: RunResult = distributed.run_on_rank_zero(lambda: json.loads(path.read_bytes()))
        return stored

    def _load_data(self, settings: Settings) -> tuple[PreparedData, Embedding | None]:
        key = [getattr(settings, name) for name in _FEATURE_SETTINGS]
        if key != self._feature_key:
            self._prepared = prepare_data(self._read_listing(settings), settings)
            if count := len(self._prepared.decisions.get_decisions()):
                progress.logger.info(f"Review decisions applied: {count:,}.")
            self._feature_key, self._auditors, self._embedded, self._leak_masks = key, {}, None, {}
        if not needs_features(settings):
            return self._prepared, None
        self._embedded = self._embedded or embed_images(self._prepared, settings)
        return self._embedded

    def _train_cell(
        self, prepared: PreparedData, embedding: Embedding | None, settings: Settings, store: Store
    ) -> RunResult:
        auditor, key = None, (settings.seed, settings.noise)
        with (
            progress.suppress_messages() if settings.mode == "frozen" else contextlib.nullcontext()
        ):
            if embedding and needs_audit(settings):
                if key not in self._auditors:
                    self._auditors[key] = audit_labels(
                        prepared.dataset, embedding.index, settings.seed
                    )
                auditor = self._auditors[key]
            trained = fit_model(prepared, embedding, auditor, settings, store)
        score = self._score_test(trained, prepared.dataset, embedding)
        if score is None:
            raise CoteachError(
                f"there is no labelled test image to score on; pass {format_parameter('test')}"
            )
        return RunResult(
            seed=settings.seed,
            accuracy=score["accuracy"],
            balanced_accuracy=score["balanced_accuracy"],
            validation=trained.fit.score.accuracy,
            k_star=trained.fit.model.k_star,
            seconds=sum(entry["seconds"] for entry in trained.fit.history),
            accuracy_by_k=trained.fit.score.by_k,
        )

    def _score_test(
        self, trained: TrainedModel, dataset: Dataset, embedding: Embedding | None
    ) -> Evaluation | None:
        """Without leaks, unless there is nothing else to score on."""
        if trained.scored_split != "test":
            return None
        if (has_features := embedding is not None) not in self._leak_masks:
            self._leak_masks[has_features] = find_duplicates(dataset, embedding).get_leak_mask(
                dataset, "test"
            )
        is_leak = self._leak_masks[has_features]
        others = replace(trained, predicted=np.where(is_leak, -1, trained.predicted))
        return others.score_split(dataset, is_leak) or trained.score_split(dataset, is_leak)

    def _read_listing(self, settings: Settings) -> Listing:
        """The data, with a test split."""
        options = ReadOptions.from_settings(settings, distributed.map_on_ranks)
        listing = read_data(self.data, options)
        if self.test is not None:
            test_options = replace(
                options,
                group_column=None,
                annotator_column=None,
                weight_column=None,
                image_directory=None,
                group_pattern=None,
                default_group_pattern=options.group_pattern,
            )
            test = select_evaluation_rows(read_data(self.test, test_options))
            kept = listing.rows.select(
                n for n, split in enumerate(listing.rows.splits) if split != "test"
            )
            return replace(listing, rows=disambiguate_names(kept + test.rows))
        if any(row.split == "test" and row.label for row in listing.rows):
            return listing
        self.scored_on = "a held-out fifth of the given labels, wrong ones included"
        # Drawn once, so that every cell is scored on the same images.
        sources = self._test_sources = self._test_sources or _draw_test_sources(listing, settings)
        splits = ["test" if row.source in sources else row.split for row in listing.rows]
        return replace(listing, rows=replace(listing.rows, splits=splits))


def _draw_test_sources(listing: Listing, settings: Settings) -> set[Source]:
    prepared = prepare_data(listing, settings)
    groups = prepared.dataset.train.get_group_ids()
    if settings.mode == "frozen":  # Near-duplicates must stay on one side of the split.
        prepared, embedding = embed_images(prepared, replace(settings, readouts=OUTPUT))
        groups = embedding.index.find_groups(
            prepared.dataset.train.labels, prepared.dataset.train.get_group_ids()
        )
    train = prepared.dataset.train
    is_test = select_holdout(train.labels + 1, groups, TEST_SHARE, 0)
    return {train.sources[row] for row in np.flatnonzero(is_test)}


def _hash_identity(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
