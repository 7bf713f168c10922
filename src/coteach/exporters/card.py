"""The model card of an export."""

from pathlib import Path

from coteach.auditing.spot_check import compute_wilson_interval
from coteach.models.weights import describe_source
from coteach.storage.record import Record


def format_card(title: str, record: Record, usage: str, check: str) -> str:
    """Markdown. `usage` describes the format's input and output, and `check` its verification."""
    trained_on = f"{record.data.images['train']:,} images"
    thresholds = record.model.thresholds if record.model else None
    order = "In the order of the output"
    names = [" ".join(name.splitlines()) for name in record.classes]
    if thresholds:
        order += ". These tags are independent (sigmoid), and each applies from its threshold"
        names = [f"{name}  {value:.3f}" for name, value in zip(names, thresholds, strict=True)]
    sections = {
        "Classes": f"{order}:\n\n" + "\n".join(f"    {n}  {name}" for n, name in enumerate(names)),
        "Preprocessing": f"{_describe_preprocessing(record)} {usage}",
        "Accuracy": f"{_describe_accuracy(record)} {check}",
        "Source and licence": "\n".join(f"- {line}" for line in _list_sources(record)),
    }
    return (
        f"# {title}\n\nAn image classifier that coteach {record.versions['coteach']} trained on "
        f"{trained_on}.\n" + "".join(f"\n## {name}\n\n{text}\n" for name, text in sections.items())
    )


def _describe_preprocessing(record: Record) -> str:
    size, edge = record.preprocessing.size, record.preprocessing.short_edge
    resizing = (
        f"resize its short edge to {edge} pixels (bicubic) and cut out the central {size}×{size}"
        if edge
        else f"resize all of it to {size}×{size} pixels (bicubic)"
    )
    ranges = "".join(
        f" In images of the kind {kind}, map {low:g} to black and {high:g} to white."
        for kind, (low, high) in record.preprocessing.value_ranges.items()
    )
    return f"Apply the image's EXIF orientation, convert it to RGB, and {resizing}.{ranges}"


def _describe_accuracy(record: Record) -> str:
    metrics = record.metrics
    assert metrics is not None
    if metrics.score and (split := metrics.scored_split):
        accuracy, count = metrics.score.accuracy, metrics.score.count
        basis = f"{split} images that training did not see, against their labels"
    elif (comparison := record.distillation) and comparison.count:
        accuracy, count = comparison.student.accuracy or 0, comparison.count
        basis = "held-out images, against labels of which some are wrong"
    elif metrics.test_accuracy is not None and not metrics.leaks:
        return f"{metrics.test_accuracy:.1%} on the test split."
    elif metrics.validated_on == "held-out labels" and not record.is_multi_label:
        return f"{metrics.validation_accuracy:.1%} on held-out labels, of which some are wrong."
    else:
        return "Not measured: the data had no test images that training did not see."
    _, low, high = compute_wilson_interval(accuracy * count, count)
    text = f"{accuracy:.1%} (95% interval {low:.1%} to {high:.1%}) on {count:,} {basis}."
    if (precision := metrics.mean_average_precision) is not None:
        text = f"mAP {precision:.1%}. Every tag is right for {text}"
    return text


def _list_sources(record: Record) -> list[str]:
    """A fine-tuned model holds none of its audit's backbones."""
    assert record.model is not None
    names = [record.settings["backbone"] or record.architecture]
    names += [record.cascade] if record.cascade and record.model.mode == "frozen" else []
    if not record.model.pretrained:
        return [f"`{Path(name).name}`, with no pretrained weights." for name in names]
    lines = [f"`{Path(name).name}`: {describe_source(name)}." for name in names]
    return [*lines, "The rights to the training images are those of their owners."]
