"""The exports of labelling tools, as tables with a row for each annotation."""

from collections.abc import Iterator
from typing import Any

from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table
from coteach.data.tables.text import build_record_table, parse_json, parse_xml
from coteach.errors import CoteachError


def read_label_studio(path: DataPath, text: str) -> Table:
    """Read Label Studio's JSON export, or a list of flat objects such as its JSON-MIN."""
    tasks = parse_json(path, text)
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise CoteachError(f"{path} is neither COCO with boxes, nor a list of tasks or rows")
    try:
        rows = [row for task in tasks for row in _flatten_task(task)]
    except (KeyError, TypeError, AttributeError) as error:
        raise CoteachError(f"{path} is not a valid Label Studio export") from error
    # Several controls keep their names, for `label_column` to choose from.
    if len({name for _, choices, _ in rows for name in choices}) == 1:
        rows = [(data, {"label": next(iter(c.values()), None)}, user) for data, c, user in rows]
    records = (
        data | choices | ({"annotator": user} if user else {}) for data, choices, user in rows
    )
    return build_record_table(path, records)


def _flatten_task(task: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any], Any]]:
    """Return the data, the choices by control, and the annotator. Predictions and
    skipped annotations are ignored."""
    if not isinstance(data := task.get("data"), dict):
        yield task, {}, None
        return
    if len(data) == 1:
        data = {"image": next(iter(data.values()))}
    done = [a for a in task.get("annotations") or () if not a.get("was_cancelled")]
    for annotation in done or [{}]:
        user = annotation.get("completed_by")
        results = annotation.get("result", ())
        if any("rectanglelabels" in result["value"] for result in results):
            raise CoteachError("for boxes, export the Label Studio project as COCO, VOC or YOLO")
        choices = {
            r.get("from_name", "label"): r["value"]["choices"]
            for r in results
            if "choices" in r["value"]
        }
        annotator = user.get("email") or user["id"] if isinstance(user, dict) else user
        yield data, choices, annotator


def read_cvat(path: DataPath) -> Table:
    """Return the tags of "CVAT for images"."""
    if (root := parse_xml(path)).find("image/tag") is None:
        raise CoteachError(
            f"{path} has no CVAT tags; for Pascal VOC, pass the data set's directory"
        )
    rows = (
        {
            "image": image.get("name"),
            "label": list(dict.fromkeys(tag.get("label") for tag in image.findall("tag"))),
            "subset": image.get("subset"),
        }
        for image in root.findall("image")
    )
    return build_record_table(path, rows)
