"""A finished run. Nothing here imports torch unless a GPU or the module itself is asked for."""

import functools
import html
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from coteach.api.predict import Prediction, predict_images
from coteach.api.search import Match, check_count, find_similar, load_text_encoder, search_text
from coteach.config.keywords import SettingKeywords
from coteach.config.settings import Settings
from coteach.data.listing import ReadOptions
from coteach.data.sources.paths import parse_path
from coteach.decisions.decision import SPOT_CHECK
from coteach.errors import CoteachError, build_unknown_name_error
from coteach.files import expand_path
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.read import Data
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.locations import find_relocation
from coteach.storage.reading import check_unchanged, read_record

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from coteach.api.cleaned_dataset import CleanedDataset
    from coteach.auditing.auditor import LabelAuditor
    from coteach.auditing.spot_check import SpotCheck
    from coteach.auditing.tags.auditor import MultiLabelAuditor
    from coteach.decisions.corrections_file import CorrectionsFile
    from coteach.pipeline.evaluate import Evaluation
    from coteach.review.finder import Finder
    from coteach.review.session import Session
    from coteach.storage.findings import Finding, Findings


class Run:
    """A finished run directory, as `train`, `audit` and `load` return it.

    Args:
        directory: The run directory.
        decisions: A file of decisions to use in place of that of the run's project.

    Attributes:
        directory: The absolute path of the run directory.
        record: The content of `run.json`.
        classes: The class names, in the order of the model's outputs.
        k_star: How many of the ordered channels the model uses; 0 for an audit.
        preprocessing: Maps the bytes of an image file to the model's input.

    Raises:
        CoteachError: If `directory` is not a finished run, or is damaged. Every method that reads
            the directory also raises it once another run has overwritten this one.
    """

    def __init__(self, directory: str | Path, decisions: str | Path | None = None) -> None:
        self._log_path = expand_path(decisions).absolute() if decisions else None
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
        """All that the audit found, as columns. Raises `CoteachError` for a run without one."""
        from coteach.storage.findings import Findings

        findings = Findings.read(self._get_current_directory(), self.classes)
        findings.locate_path = find_relocation(self.directory, self.record).locate_path
        return findings

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.directory, self.record)

    @functools.cached_property
    def _finder(self) -> "Finder":
        from coteach.review.finder import Finder

        return Finder(self._get_current_directory(), self.findings, load_text_encoder)

    def to_frame(self) -> Any:
        """Return the findings as a pandas frame, with the columns of `labels.csv` and more.

        Raises:
            CoteachError: If the run has no audit, or if pandas is not installed.
        """
        return self.findings.to_frame()

    def to_dataset(
        self, split: str = "train", transform: "Callable[[Image], Any] | None" = None
    ) -> "CleanedDataset":
        """Return a torch `Dataset` of a split's labelled images, with the audit's soft targets.

        Args:
            split: "train", "val" or "test".
            transform: Applied to each PIL image.

        Raises:
            CoteachError: If the run has no audit or no images.
        """
        from coteach.api.cleaned_dataset import CleanedDataset

        self._check_has_images()
        self._check_has_classes("to_dataset")
        return CleanedDataset(self.findings, split, transform, self.preprocessing.value_ranges)

    def load_auditor(self) -> "LabelAuditor | MultiLabelAuditor":
        """Return the fitted audit, which takes the features that `record.audit.features` describes.

        Raises:
            CoteachError: If the run has no saved auditor.
        """
        from coteach.pipeline.reference import load_auditor

        return load_auditor(self._get_current_directory(), self.record)

    def check(
        self, *, max_noise_rate: float | None = None, max_leak_count: int | None = None
    ) -> list[str]:
        """Check the data's own labels, as they are before any decision, against limits.

        Args:
            max_noise_rate: The largest share of wrong labels in any split, from 0 to 1.
            max_leak_count: The largest number of leaked images.

        Returns:
            A sentence for each limit that the data exceeds; empty if it passes.

        Raises:
            CoteachError: If the run has no audit, or if a limit is out of range.
        """
        from coteach.report.gate import list_violations

        if self.record.audit is None:
            raise CoteachError(f"{self.directory} has no audit to check")
        return list_violations(self.record, max_noise_rate, max_leak_count)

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
        """Classify images.

        Args:
            images: A file, a directory, a table, a frame, a data set, a PIL image, an array of
                pixels or a file's bytes; or a list of those.
            top_k: How many classes' probabilities to give; None gives all.
            image_column: The table's column of images; by default the one that the run used.
            image_directory: Where a table's images are; by default they are looked for near it.
            encoding: That of a text table.
            device: "cpu", "cuda", "mps" or "auto".

        Returns:
            A prediction for each image, in order. An unreadable image has a `problem`.

        Raises:
            CoteachError: If the run has no model, or if `images` cannot be listed.
        """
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
        """Measure the accuracy on labelled data, with the project's decisions applied to it.

        Args:
            data: As for `train`.
            against: Another run, for the paired difference from its accuracy.
            label_column: The table's column of labels; by default the one that the run used.
            class_depth: The level of the class directories, where the layout is ambiguous.
            split: By default the test split, else the val split, else all of `data`.
            image_column: The table's column of images; by default the one that the run used.
            image_directory: Where a table's images are; by default they are looked for near it.
            encoding: That of a text table.
            device: "cpu", "cuda", "mps" or "auto".

        Returns:
            The scores, overall and by class, and the mistakes.

        Raises:
            CoteachError: If the run has no model, or if `data` has no labelled image.
        """
        from coteach.api.evaluate import evaluate_run

        options = replace(
            self._get_read_options(image_column, image_directory, encoding),
            label_column=label_column,
            class_depth=Settings(class_depth=class_depth).class_depth,
        )
        other = against if against is None or isinstance(against, Run) else Run(against)
        predictors = self._predictor, other._predictor if other else None
        return evaluate_run(predictors, data, options, split, device, self._open_corrections().log)

    def export(
        self,
        out: str | Path | None = None,
        *,
        format: Literal["onnx", "torch", "timm"] = "onnx",
        precision: Literal["auto", "float32", "int8"] = "auto",
        out_of_distribution: bool = False,
    ) -> Path:
        """Write the model in a form that needs no coteach, checked against `predict`.

        Its model card goes beside a file, as NAME.onnx.md or NAME.pt2.md, or into the directory.

        Args:
            out: The new file or directory; by default named after the run directory.
            format: "onnx"; "torch", for a `torch.export` program; or, for a student, "timm".
            precision: For ONNX. "auto" is that of `predict`, "float32" has standard operators
                only, and "int8" quantises a student.
            out_of_distribution: For ONNX, add a second output of that name.

        Returns:
            The path of the file or the directory.

        Raises:
            CoteachError: If the run's model has no such form, or no outlier score where one is
                requested.
        """
        from coteach.api.export import SUFFIXES, ExportOptions, export_run

        options = ExportOptions(format, precision, out_of_distribution)
        path = expand_path(out or f"{self.directory.resolve().name}{SUFFIXES[format]}")
        export_run(self._predictor, path, options)
        return path

    def distill(
        self,
        out: str | Path | None = None,
        *,
        unlabelled: Data | None = None,
        overwrite: bool = False,
        **overrides: Unpack[SettingKeywords],
    ) -> "Run":
        """Train one small network on this run's images and posterior. An interrupted call resumes.

        Args:
            out: The student's run directory; by default NAME-student, beside this one.
            unlabelled: More images, which this run's model labels for the student.
            overwrite: Replace a finished run in `out`.
            **overrides: The student's settings, such as `backbone`, `image_size`, `epochs` and
                `time_limit`.

        Returns:
            The student's run.

        Raises:
            CoteachError: If this run has no model or its data is gone, if a setting is invalid or
                is not the student's, or if `out` is in use.
        """
        from coteach.pipeline.distill import build_student_job
        from coteach.pipeline.job import run_job

        self._get_current_directory()
        job = build_student_job(
            self._predictor, out, unlabelled, overwrite, self._log_path, overrides
        )
        return run_job(job, complete_run)

    def export_tasks(
        self,
        out: str | Path,
        *,
        image_url: str | None = None,
        count: int | None = None,
        queue: Literal["suspects", "unlabelled"] | None = None,
    ) -> int:
        """Write images as Label Studio tasks, and their configuration beside them.

        Args:
            out: The new `.json` file.
            image_url: A prefix for each image's name. By default a task holds a small copy.
            count: Write only this many: the most suspect, or those of the highest priority.
            queue: The suspects, or the unlabelled images that have no decision yet. By default
                the latter if the run has any, and either `count` is set or it has no suspect.

        Returns:
            The number of tasks.

        Raises:
            CoteachError: If `out` exists, or if the run has no audit or no readable images.
        """
        from coteach.exporters.label_studio import write_tasks

        self._check_has_images()
        self._check_has_classes("tasks")
        check_count(count)
        if queue not in (None, "suspects", "unlabelled"):
            raise build_unknown_name_error("queue", queue, ["suspects", "unlabelled"])
        findings = self.findings
        is_selected, is_unlabelled = findings["suspect"], findings["label"] < 0
        is_labelling = is_unlabelled.any() and (count or not is_selected.any())
        if queue == "unlabelled" or (not queue and is_labelling):
            self._session.refresh()
            is_selected = is_unlabelled & ~self._session.labels.is_decided
        rows, ranges = np.flatnonzero(is_selected)[:count].tolist(), self.preprocessing.value_ranges
        return write_tasks(findings, rows, expand_path(out), image_url, ranges)

    def find_similar(
        self, image: "str | Path | Image | bytes | np.ndarray", count: int = 24
    ) -> list[Match]:
        """Find the run's images, of any split, that are most like one image.

        Args:
            image: The name of one of the run's images, which is left out of the result; or any
                one image that `predict` takes.
            count: How many to return.

        Returns:
            The matches, the most similar first.

        Raises:
            CoteachError: If the run has no stored features, or if `image` cannot be read.
        """
        return find_similar(self._finder, self.record, image, count)

    def search(self, text: str, count: int = 24) -> list[Match]:
        """Find the run's images that best match a description, such as "snack wrapper".

        Args:
            text: A few words.
            count: How many to return.

        Returns:
            The matches, the best first. Some are returned even if none fits.

        Raises:
            CoteachError: If the run did not use SigLIP 2, or if its text tower cannot be had.
        """
        return search_text(self._finder, text, count)

    def review(
        self, *, spot_check: int = 0, port: int | None = None, browser: bool = True
    ) -> "Run":
        """Serve the review page on this machine until interrupted.

        Args:
            spot_check: Label this many random images, to measure the true accuracy.
            port: By default 8642, or any that is free.
            browser: Open the page in a browser.

        Returns:
            The run that was open last: this one, or one that the page has retrained.

        Raises:
            CoteachError: If the run has no audit or no images, or if `port` is in use.
        """
        from coteach.review.server import serve

        self._check_has_images()
        if spot_check:
            self._check_has_classes("a spot check")
        session = self._open_session(spot_check)
        directory = serve(session, port, browser)
        self.update_report()
        return self if directory == self.directory else Run(directory, self._log_path)

    def spot_check(self) -> "SpotCheck | None":
        """Return the true accuracy and noise rate from `review(spot_check=N)`; None without one.

        Raises:
            CoteachError: If the run has no audit.
        """
        self._get_current_directory()
        return self._session.score_spot_check()

    def update_report(self) -> None:
        """Write the review's progress, and the result of `spot_check`, into `report.html`."""
        from coteach.report.page import write_review_status

        if self.record.audit and (self._get_current_directory() / schema.CORRECTIONS).exists():
            self._session.update_report()
        else:
            write_review_status(self._get_current_directory(), None)

    def relabel(
        self,
        out: str | Path,
        *,
        threshold: float | None = None,
        copy: bool = False,
        drop_duplicates: bool = False,
        drop_leaks: bool = False,
    ) -> dict[str, int]:
        """Write a copy of the data with the project's decisions applied.

        Args:
            out: The new table or directory.
            threshold: Also apply the suggestions of at least this probability.
            copy: Fill directories with copies of the images, not links.
            drop_duplicates: Keep one image of each set of copies.
            drop_leaks: Keep each set of copies in one split.

        Returns:
            How many images were reviewed, model-labelled, dropped and renamed.

        Raises:
            CoteachError: If `out` exists, or if the data cannot be found.
        """
        from coteach.api.relabel import RelabelOptions, relabel_data

        options = RelabelOptions(threshold, copy, drop_duplicates, drop_leaks)
        return relabel_data(self.record, self._open_corrections(), expand_path(out), options)

    def import_history(self) -> int:
        """Add the decisions that coteach 0.4 kept in the user's home to the project's file.

        Only those that were made on this run's images and labels are added. The old history, which
        `COTEACH_HISTORY` may name, is left as it is.

        Returns:
            The number of decisions that were added or withdrawn.

        Raises:
            CoteachError: If the history cannot be read.
            OSError: If the project's file cannot be written.
        """
        from coteach.storage.migrations.history import import_history

        return import_history(self.directory, self.record, self._open_corrections())

    def module(self) -> "torch.nn.Module":
        """Return the model in PyTorch, from (B, size, size, 3) bytes to class probabilities.

        Raises:
            CoteachError: If the run has no model, or if its backbone's weights cannot be had.
        """
        return self._predictor.restore_module()

    def summary(self) -> str:
        """Return the text that `coteach train` prints."""
        from coteach.report.summary import format_summary

        check = self.spot_check() if self._has_spot_check() else None
        return format_summary(self.directory, self.record, check)

    def _open_corrections(self) -> "CorrectionsFile":
        """The run's corrections and its project's log, with every edit that the log lacked."""
        from coteach.storage.project import open_run_corrections

        return open_run_corrections(self._get_current_directory(), self.record, self._log_path)

    @functools.cached_property
    def _session(self) -> "Session":
        """It follows later decisions, so the report and the summary share one reading of them."""
        return self._open_session()

    def _open_session(self, sample_size: int = 0) -> "Session":
        from coteach.review.session import Session

        directory = self._get_current_directory()
        return Session(directory, self.findings, sample_size, self._log_path, load_text_encoder)

    def _has_spot_check(self) -> bool:
        path = self._get_current_directory() / schema.CORRECTIONS
        # Only a file that names a spot check is worth resolving.
        return (
            bool(self.record.audit) and path.exists() and SPOT_CHECK.encode() in path.read_bytes()
        )

    def _get_current_directory(self) -> Path:
        check_unchanged(self.directory, self.record)
        return self.directory

    def _check_has_images(self) -> None:
        if not self.record.data.has_images:
            raise CoteachError(
                f"{self.directory} was audited without images; see its {schema.LABELS}"
            )

    def _check_has_classes(self, purpose: str) -> None:
        if self.record.is_multi_label:
            raise CoteachError(f"{purpose} needs one class for each image, and this run has tags")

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

    def __reduce__(self) -> tuple[type["Run"], tuple[Path, Path | None]]:
        """Another process opens the directory anew."""
        return Run, (self.directory, self._log_path)

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    def _repr_html_(self) -> str:
        if not (report := self._get_current_directory() / schema.REPORT).is_file():
            return f"<pre>{html.escape(self.summary())}</pre>"
        page = html.escape(report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'


def load(directory: str | Path, decisions: str | Path | None = None) -> Run:
    """Open a run directory. This executes nothing that the directory holds.

    Args:
        directory: A directory that `train` or `audit` has written.
        decisions: A file of decisions to use in place of that of the run's project.

    Returns:
        The run.

    Raises:
        CoteachError: If `directory` is not a finished run, or is damaged.
    """
    return Run(directory, decisions)


def complete_run(directory: Path) -> Run:
    """The steps after a run is published: its spot check, and the notice of an old history."""
    from coteach.report.summary import format_command
    from coteach.storage.migrations.history import count_missing_rows, get_history_path

    if (run := Run(directory))._has_spot_check():
        run.update_report()
    if run.record.settings["history"] and (count := count_missing_rows(directory, run.record)):
        logger.warning(
            f"{get_history_path()} holds {count:,} decisions or withdrawals on these images that "
            "this project does not have. To add them: "
            + format_command("import-history", run.directory)
        )
    return run
