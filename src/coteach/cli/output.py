"""Results as text for a terminal."""

import logging
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from coteach.errors import format_names, is_displayable, quote_name
from coteach.progress import logger

if TYPE_CHECKING:
    from coteach.api.inspect import Inspection
    from coteach.api.predict import Prediction
    from coteach.pipeline.evaluate import Evaluation

MAX_CLASSES, MAX_MATRIX_CLASSES, LISTED_CONFUSIONS = 50, 12, 10


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces `sys.stderr` while it is shown, so it is looked up each time.
        print(escape_control_characters(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """During the block, print the package's log messages from level INFO, and only here."""
    handler, level, propagate = StderrHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def escape_control_characters(text: str) -> str:
    """Prevents a file or class name from sending escape sequences to the terminal."""
    return "".join(c if is_displayable(c) or c == "\n" else repr(c)[1:-1] for c in text)


def format_predictions(
    predictions: Sequence["Prediction"], top_k: int, classes: Sequence[str]
) -> str:
    """CSV, with the runners-up to `top_k` and then a column for each of `classes`."""
    from coteach.data.safe_csv import format_csv

    header = ["image", "label", "confidence", "out_of_distribution"]
    header += [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence")]
    header += [f"p_{name}" for name in classes]

    def format_row(prediction: "Prediction") -> list[str]:
        if prediction.problem:
            return [prediction.image] + [""] * (len(header) - 1)
        texts = {name: f"{value:.4f}" for name, value in prediction.probabilities.items()}
        ranked = [cell for item in list(texts.items())[:top_k] for cell in item]
        flag = {True: "true", False: "false", None: ""}[prediction.out_of_distribution]
        return [
            prediction.image,
            prediction.label,
            f"{prediction.confidence:.4f}",
            flag,
            *ranked[2:],
            *(texts[name] for name in classes),
        ]

    return format_csv(header, map(format_row, predictions))


def _format_tag_evaluation(result: "Evaluation") -> str:
    lines = [
        f"mAP {result['mean_average_precision'] or 0:.1%}, on {result['count']:,} images"
        + (f", of which {result['leaks']:,} are leaks." if result["leaks"] else "."),
        f"Every tag is right on {result['accuracy']:.1%} of them.",
        *_format_difference(result),
    ]
    figures = "f1", "precision", "recall", "average_precision"
    rows = [
        [name, f"{score['count']:,}", *(f"{score[key]:.1%}" for key in figures)]  # type: ignore[literal-required]
        for name, score in result["per_tag"].items()
    ]
    return "\n".join(
        [*lines, "", *_format_table(["tag", "images", "F1", "precision", "recall", "AP"], rows)]
    )


def _format_difference(result: "Evaluation") -> list[str]:
    if not (difference := result["difference"]):
        return []
    low, high = (100 * bound for bound in difference["interval"])
    return [
        f"Against the other run: {100 * difference['estimate']:+.1f} points (95% interval "
        f"{low:+.1f} to {high:+.1f}), on {difference['count']:,} images that neither has seen."
        + (" That may be chance." if low <= 0 <= high else "")
    ]


def format_evaluation(result: "Evaluation") -> str:
    if result["mean_average_precision"] is not None:
        return _format_tag_evaluation(result)
    lines = [
        f"Accuracy {result['accuracy']:.1%}, balanced {result['balanced_accuracy']:.1%}, "
        f"on {result['count']:,} images."
    ]
    if result["accuracy_without_leaks"] is None:
        lines.insert(0, "The run trained on these images, so this says nothing about new ones.")
    elif result["leaks"]:
        lines = [
            f"Accuracy {result['accuracy_without_leaks']:.1%}, "
            f"on {result['count'] - result['leaks']:,} images without leaks.",
            f"With {result['leaks']:,} that the run trained on, or that leak into its training:",
            *lines,
        ]
    has_both = result["leaks"] and result["accuracy_without_leaks"] is not None
    lines.insert(
        1 if has_both else len(lines),
        "Its 95% interval is {:.1%} to {:.1%}.".format(*result["interval"]),
    )
    if result["reviewed"]:
        lines.append(
            f"Reviewed labels: {result['reviewed']:,}. On the labels as given, accuracy is "
            f"{result['accuracy_on_given_labels']:.1%}."
        )
    if (error := result["mean_absolute_error"]) is not None:
        kappa = (
            ""
            if result["weighted_kappa"] is None
            else f", quadratic weighted kappa {result['weighted_kappa']:.3f}"
        )
        lines.append(f"Mean absolute error {error:.3f} grades{kappa}.")
    lines += _format_difference(result)
    if result["unseen_classes"]:
        lines.append(
            f"Not in training, so counted as errors: {format_names(result['unseen_classes'])}."
        )
    if result["skipped"] or result["unlabelled"]:
        lines.append(
            f"Not scored: {result['skipped']:,} skipped, {result['unlabelled']:,} unlabelled."
        )
    rows = [
        [
            name,
            f"{c['count']:,}",
            f"{c['accuracy']:.1%}",
            "" if c["precision"] is None else f"{c['precision']:.1%}",
        ]
        for name, c in result["per_class"].items()
    ]
    by_class = _format_table(["class", "images", "accuracy", "precision"], rows)
    return "\n".join([*lines, "", *by_class, "", *_format_confusion(result["confusion"])])


def _format_confusion(confusion: dict[str, dict[str, int]]) -> list[str]:
    """The matrix, or with many classes its largest cells."""
    names = list(dict.fromkeys([*confusion, *(name for row in confusion.values() for name in row)]))
    if len(names) <= MAX_MATRIX_CLASSES:
        rows = [
            [label, *(f"{row.get(name, 0):,}" for name in names)]
            for label, row in confusion.items()
        ]
        return _format_table(["label \\ predicted", *names], rows)
    cells = [(n, a, b) for a, row in confusion.items() for b, n in row.items() if a != b]
    largest = sorted(cells, key=lambda cell: -cell[0])[:LISTED_CONFUSIONS]
    return _format_table(
        ["label", "predicted", "images"], [[a, b, f"{n:,}"] for n, a, b in largest]
    )


def format_inspection(result: "Inspection") -> str:
    lines = [f"Layout: {result['layout']}"]
    lines.append(
        f"Labels: {'several tags' if result['multi_label'] else 'one class'} for each image"
    )
    lines += [f"{role.capitalize()} column: {column}" for role, column in result["columns"].items()]
    lines.append(
        f"Images: {result['found']:,} found, {result['used']:,} used, "
        f"{len(result['skipped']):,} skipped"
    )
    if result["unlabelled"]:
        lines.append(f"Unlabelled: {result['unlabelled']:,}")
    if result["with_several_votes"]:
        lines.append(f"With several votes: {result['with_several_votes']:,}")
    lines += [
        f"Merged into {quote_name(name)}: {format_names(forms)}"
        for name, forms in result["merged_spellings"].items()
    ]
    if result["unseen_classes"]:
        lines.append(f"Not in the training split: {format_names(result['unseen_classes'])}")
    by_reason = defaultdict(list)
    for item in result["skipped"]:
        by_reason[item["reason"]].append(item["image"])
    lines += [
        f"Skipped, {reason}: {format_names(images, 5)}" for reason, images in by_reason.items()
    ]
    rows = [
        [name, *(f"{n:,}" for n in counts.values())] for name, counts in result["classes"].items()
    ]
    return "\n".join(
        [
            *lines,
            "",
            *_format_table(
                [
                    f"{len(rows):,} {'tags' if result['multi_label'] else 'classes'}",
                    *result["splits"],
                ],
                rows,
            ),
        ]
    )


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    shown = [header, *rows[:MAX_CLASSES]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in shown
    ]
    return lines + [f"… and {len(rows) - MAX_CLASSES:,} more; --json lists all"] * (
        len(rows) > MAX_CLASSES
    )
