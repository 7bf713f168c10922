"""A finished run. Nothing here imports torch unless a GPU or the module itself is asked for."""

import functools
import html
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coteach.api.predict import Prediction, predict_images
from coteach.config.settings import Settings
from coteach.data.listing import ReadOptions
from coteach.data.sources.paths import (
    parse_path,
)
from coteach.errors import (
    CoteachError,
)
from coteach.files import expand_path
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.read import Data
from coteach.storage import schema
from coteach.storage.record import check_unchanged, read_record

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from coteach.api.cleaned_dataset import CleanedDataset
    from coteach.auditing.auditor import LabelAuditor
    from coteach.auditing.spot_check import SpotCheck
    from coteach.pipeline.evaluate import Evaluation
    from coteach.storage.findings import Finding, Findings


class Run:
    def __init__(self, directory: str | Path) -> None:
        self.directory = expand_path(directory).absolute()
        self.record = read_record(self.directory)
        self.classes = self.record.classes
        self.k_star = self.record.k_star
        self.preprocessing = self.record.preprocessing.to_preprocessing()

    @property
    def noise_rate(self) -> float | None:
        """The estimated share of wrong labels; None for a run with no audit."""
        return self.record.audit.noise_rate if self.record.audit else None

    @property
    def labels(self) -> list["Finding"]:
        """The rows of `labels.csv`. `pandas.DataFrame(run.labels)` makes a frame of them."""
        return self.findings.list_findings()

    @property
    def suspects(self) -> list["Finding"]:
        """The images whose label should be reviewed, most suspect first."""
        return [row for row in self.labels if row.suspect]

    @functools.cached_property
    def findings(self) -> "Findings":
        from coteach.storage.findings import Findings

        return Findings.read(self._get_current_directory(), self.classes)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.directory, self.record)

    def to_frame(self) -> Any:
        """The findings as a pandas frame: the columns of `labels.csv`, and more."""
        return self.findings.to_frame()

    def to_dataset(
        self, split: str = "train", transform: "Callable[[Image], Any] | None" = None
    ) -> "CleanedDataset":
        """A torch `Dataset` of the split's labelled images, with the audit's soft targets."""
        from coteach.api.cleaned_dataset import CleanedDataset

        self._check_has_images()
        return CleanedDataset(self.findings, split, transform, self.preprocessing.value_ranges)

    def load_auditor(self) -> "LabelAuditor":
        """The fitted audit. It takes the features that `record.audit.features` describes."""
        from coteach.pipeline.reference import load_auditor

        return load_auditor(self._get_current_directory())

    def check(
        self, *, max_noise_rate: float | None = None, max_leak_count: int | None = None
    ) -> list[str]:
        """A sentence for each limit that the data exceeds; empty if it passes."""
        from coteach.report.gate import list_violations

        if self.record.audit is None:
            raise CoteachError(f"{self.directory} has no audit to check")
        return list_violations(
            self.record.audit, self.record.data.unseen_classes, max_noise_rate, max_leak_count
        )

    def predict(
        self,
        images: "Data | Image | bytes | np.ndarray | Iterable[Data | Image | bytes | np.ndarray]",
        *,
        top_k: int | None = 1,
        image_column: str | None = None,
        image_directory: str | Path | None = None,
        encoding: str = "utf-8-sig",
        device: str = "cpu",
    ) -> list[Prediction]:
        """A prediction for each image, in order. `images` is a file, a directory, a table, a frame,
        a data set, a PIL image, an array of pixels or a file's bytes, or a list of those. A `top_k`
        of None gives the probabilities of all the classes."""
        options = replace(
            self._get_read_options(image_column, image_directory, encoding), need_labels=False
        )
        return predict_images(self._predictor, images, options, top_k, device)

    def evaluate(
        self,
        data: Data,
        *,
        against: "str | Path | Run | None" = None,
        label_column: str | None = None,
        image_column: str | None = None,
        image_directory: str | Path | None = None,
        class_depth: int | None = None,
        encoding: str = "utf-8-sig",
        split: str | None = None,
        device: str = "cpu",
    ) -> "Evaluation":
        """Accuracy on labelled `data`: its test split, else its val split, else all of it. With
        `against`, also the paired difference from that run's."""
        from coteach.api.evaluate import evaluate_run

        options = replace(
            self._get_read_options(image_column, image_directory, encoding),
            label_column=label_column,
            class_depth=Settings(class_depth=class_depth).class_depth,
        )
        other = against if against is None or isinstance(against, Run) else Run(against)
        return evaluate_run(
            self._predictor, other._predictor if other else None, data, options, split, device
        )

    def export(self, out: str | Path | None = None, *, out_of_distribution: bool = False) -> Path:
        """Write one ONNX file that needs only ONNX Runtime, checked against `predict`. With
        `out_of_distribution` it has a second output of that name."""
        from coteach.exporters.onnx_file import export_model

        predictor, path = (
            self._predictor,
            expand_path(out or f"{self.directory.resolve().name}.onnx"),
        )
        threshold = self.record.outlier_threshold if out_of_distribution else None
        if out_of_distribution and threshold is None:
            raise CoteachError(
                f"{self.directory} has no outlier score, which needs frozen features and the audit"
            )
        source = predictor.verify_graph()
        export_model(
            source, path, predictor.get_engine("cpu", 1), self.preprocessing.size, threshold
        )
        return path

    def export_tasks(self, out: str | Path, *, image_url: str | None = None) -> int:
        """Write the suspects as Label Studio tasks, and return how many. Each holds a small copy of
        its image, or else `image_url` followed by the image's name."""
        from coteach.exporters.label_studio import write_tasks

        self._check_has_images()
        return write_tasks(
            self.findings, expand_path(out), image_url, self.preprocessing.value_ranges
        )

    def review(
        self, *, spot_check: int = 0, port: int | None = None, browser: bool = True
    ) -> "Run":
        """Serve the review page on this machine until interrupted. Returns the run that was open
        last: this one, or one that the page has retrained."""
        from coteach.review.server import serve
        from coteach.review.session import Session

        self._check_has_images()
        session = Session(self._get_current_directory(), self.findings, spot_check)
        directory = serve(session, port, browser)
        self.update_report()
        return self if directory == self.directory else Run(directory)

    def spot_check(self) -> "SpotCheck | None":
        """True accuracy and noise rate from the decisions of `review --spot-check`, if any."""
        from coteach.review.session import Session

        return Session(self._get_current_directory(), self.findings).score_spot_check()

    def update_report(self) -> None:
        """Write the current result of `spot_check` into `report.html`."""
        from coteach.report.page import write_spot_check
        from coteach.review.session import Session

        if self._is_reviewed():
            Session(self._get_current_directory(), self.findings).sample.update_report()
        else:
            write_spot_check(self.directory, None, None)

    def relabel(
        self,
        out: str | Path,
        *,
        threshold: float | None = None,
        copy: bool = False,
        drop_duplicates: bool = False,
        drop_leaks: bool = False,
    ) -> dict[str, int]:
        """Write the data with its corrections, and suggestions of probability at least `threshold`.
        Returns how many images were reviewed, model-labelled and dropped."""
        from coteach.api.relabel import relabel_data

        directory, dropping = self._get_current_directory(), (drop_duplicates, drop_leaks)
        return relabel_data(directory, self.record, expand_path(out), threshold, copy, *dropping)

    def module(self) -> "torch.nn.Module":
        """The model in PyTorch, from (B, size, size, 3) bytes to class probabilities."""
        return self._predictor.restore_module()

    def summary(self) -> str:
        from coteach.report.summary import format_summary

        check = self.spot_check() if self._is_reviewed() else None
        return format_summary(self.directory, self.record, check)

    def _is_reviewed(self) -> bool:
        return bool(self.record.audit) and (self.directory / schema.CORRECTIONS).exists()

    def _get_current_directory(self) -> Path:
        check_unchanged(self.directory, self.record)
        return self.directory

    def _check_has_images(self) -> None:
        if not self.record.data.has_images:
            raise CoteachError(
                f"{self.directory} was audited without images; see its {schema.LABELS}"
            )

    def _get_read_options(
        self, image_column: str | None, image_directory: str | Path | None, encoding: str
    ) -> ReadOptions:
        directory, data = (
            parse_path(image_directory) if image_directory else None,
            self.record.data,
        )
        options = ReadOptions(
            image_column=image_column, encoding=encoding, image_directory=directory
        )
        return options.inherit(data.columns, self.record.settings, data.case_sensitive)

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    def _repr_html_(self) -> str:
        if not (report := self._get_current_directory() / schema.REPORT).is_file():
            return f"<pre>{html.escape(self.summary())}</pre>"
        page = html.escape(report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'


def load(directory: str | Path) -> Run:
    """Open a run directory. This executes nothing that the directory holds."""
    return Run(directory)
