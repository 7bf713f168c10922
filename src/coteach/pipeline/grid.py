"""The runs of a comparison, which share their features, audits and first stages."""

import contextlib
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from coteach import distributed, progress
from coteach.auditing.folds import select_holdout
from coteach.config.readouts import OUTPUT
from coteach.config.runtime import Runtime, resolve_runtime
from coteach.config.settings import Settings
from coteach.config.validation import Stage
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers.table import disambiguate_names
from coteach.data.sources import Source
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file
from coteach.pipeline.analyse import analyse_images
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.evaluate import Evaluation
from coteach.pipeline.fit import TrainedModel, create_store, fit_model, needs_features
from coteach.pipeline.planning.draft import draft_plan
from coteach.pipeline.prepare import prepare_data
from coteach.pipeline.read import Data, read_data, select_evaluation_rows
from coteach.report.comparison import RunResult
from coteach.storage import schema
from coteach.training.store import Store

TEST_SHARE = 0.2
RESULT_FILE = "result.json"
_FEATURE_STAGES = [stage for stage in Stage if stage <= Stage.FEATURES]


class GridRunner:
    def __init__(self, data: Data, test: Data | None, output_directory: Path) -> None:
        self.data, self.test, self.output_directory = data, test, output_directory
        self.scored_on = "the test labels"
        self._feature_key: dict[str, Any] = {}
        self._test_sources: set[Source] = set()
        # By whether it has features, and its seed; None stands for the data as it was read.
        self._analyses: dict[tuple[bool, int | None], Analysis] = {}

    def get_result(self, settings: Settings) -> RunResult:
        """The stored result, after training if there is none."""
        runtime = resolve_runtime(settings.device, settings.precision)
        analysis = self._get_analysis(settings, runtime)
        store = create_store(self.output_directory, analysis, settings)
        test = analysis.dataset.splits["test"]
        stage1_directory = self.output_directory / "cells" / _hash_identity(store.stage1_identity)
        directory = stage1_directory / _hash_identity(
            [store.identity, test.names, test.labels.tolist()]
        )
        path = directory / RESULT_FILE
        if not path.exists():
            siblings = tuple(sorted(stage1_directory.glob(f"*/{schema.RESULTS}")))
            store = replace(store, directory=directory, stage1_directories=siblings)
            write_file(path, json.dumps(self._train_cell(analysis, settings, runtime, store)))
            (directory / schema.CHECKPOINT).unlink(missing_ok=True)
        stored: RunResult = json.loads(path.read_bytes())
        return stored

    def _get_analysis(self, settings: Settings, runtime: Runtime) -> Analysis:
        if (key := settings.get_values(*_FEATURE_STAGES)) != self._feature_key:
            prepared = prepare_data(self._read_listing(settings, runtime), settings)
            if count := len(prepared.decisions.resolution.latest):
                progress.logger.info(f"Review decisions applied: {count:,}.")
            self._feature_key, self._analyses = key, {(False, None): Analysis(prepared, 0)}
        analyses, has_features = self._analyses, needs_features(settings)
        if (has_features, None) not in analyses:
            analyses[True, None] = analyse_images(analyses[False, None].prepared, settings, runtime)
        if (has_features, settings.seed) not in analyses:
            analyses[has_features, settings.seed] = analyses[has_features, None].reseed(settings)
        return analyses[has_features, settings.seed]

    def _train_cell(
        self, analysis: Analysis, settings: Settings, runtime: Runtime, store: Store
    ) -> RunResult:
        with contextlib.nullcontext() if settings.finetune else progress.suppress_messages():
            trained = fit_model(analysis, settings, runtime, store)
        # Leaks do not depend on the seed, so every cell is scored on the same images.
        score = _score_test(trained, self._analyses[needs_features(settings), None])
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

    def _read_listing(self, settings: Settings, runtime: Runtime) -> Listing:
        """The data, with a test split."""
        options = ReadOptions.from_settings(settings, distributed.map_on_ranks)
        listing = distributed.call_on_all_ranks(read_data, self.data, options)
        if listing.is_multi_label:
            raise CoteachError("compare needs one class for each image, and this data has tags")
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
            test = select_evaluation_rows(
                distributed.call_on_all_ranks(read_data, self.test, test_options)
            )
            kept = listing.rows.select(
                n for n, split in enumerate(listing.rows.splits) if split != "test"
            )
            return replace(listing, rows=disambiguate_names(kept + test.rows))
        if any(row.split == "test" and row.label for row in listing.rows):
            return listing
        self.scored_on = "a held-out fifth of the given labels, wrong ones included"
        # Drawn once, so that every cell is scored on the same images.
        sources = self._test_sources = self._test_sources or _draw_test_sources(
            listing, settings, runtime
        )
        splits = ["test" if row.source in sources else row.split for row in listing.rows]
        return replace(listing, rows=replace(listing.rows, splits=splits))


def _score_test(trained: TrainedModel, analysis: Analysis) -> Evaluation | None:
    """Excludes leaks, unless every test image is one."""
    if trained.scored_split != "test":
        return None
    dataset = analysis.dataset
    is_leak = analysis.duplicates.get_leak_mask(dataset, "test")
    others = replace(trained, predicted=np.where(is_leak, -1, trained.predicted))
    return others.score_split(dataset, is_leak) or trained.score_split(dataset, is_leak)


def _draw_test_sources(listing: Listing, settings: Settings, runtime: Runtime) -> set[Source]:
    analysis = Analysis(prepare_data(listing, settings), settings.seed)
    if settings.mode == "frozen":  # Near-duplicates must stay on one side of the split.
        size = draft_plan(settings).first_pass_size  # The runs then find these features cached.
        first_pass = replace(settings, readouts=OUTPUT, first_pass_size=size)
        analysis = analyse_images(analysis.prepared, first_pass, runtime)
    train = analysis.dataset.train
    groups = train.get_group_ids()
    if analysis.features:
        groups = analysis.features.index.find_groups(train.labels, groups)
    is_test = select_holdout(train.labels + 1, groups, TEST_SHARE, 0)
    return {train.sources[row] for row in np.flatnonzero(is_test)}


def _hash_identity(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
