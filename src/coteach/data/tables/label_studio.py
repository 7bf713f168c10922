"""Label Studio's exports, as tables with a row for each annotation."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import OUTPUT_COLUMNS, Table
from coteach.data.tables.text import build_record_table, parse_json
from coteach.errors import CoteachError

type JsonObject = dict[str, Any]

_ANNOTATION_KEYS = ("created_at", "updated_at", "lead_time")
_TASK_ID_COLUMNS = ("task_id", "id")


@dataclass(frozen=True)
class AnnotationTable(Table):
    """JSON lists a task's annotations oldest first, and JSON-MIN and CSV newest first."""

    def read_labels(self, column: str) -> list[str]:
        """Return for each row the label of its task's newest annotation."""
        labels = super().read_labels(column)
        for rows in self._group_rows():
            newest = next((labels[row] for row in rows if labels[row]), "")
            for row in rows:
                labels[row] = newest
        return labels

    def read_votes(self, column: str) -> list[str]:
        """Return each row's own label, or none if its annotator has given a newer one."""
        labels = super().read_labels(column)
        annotators = self.read_optional_cells("annotator")
        for rows in self._group_rows():
            newest = {annotators[row]: row for row in reversed(rows) if labels[row]}
            for row in set(rows) - set(newest.values()):
                labels[row] = ""
        return labels

    def _group_rows(self) -> list[list[int]]:
        """Return the row indices of each task, newest first."""
        created, updated, annotation_ids = map(
            self.read_optional_cells, ("created_at", "updated_at", "annotation_id")
        )
        task_ids = self.read_cells(next(c for c in _TASK_ID_COLUMNS if c in self.header))
        by_task = defaultdict(list)
        for row, task_id in enumerate(task_ids):
            by_task[task_id or row].append(row)

        def make_sort_key(row: int) -> tuple[float, float, int]:
            number = float(annotation_ids[row]) if annotation_ids[row].isdecimal() else 0
            return _parse_time(updated[row] or created[row]), number, row

        return [sorted(rows, key=make_sort_key, reverse=True) for rows in by_task.values()]


def _parse_time(text: str) -> float:
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return 0


def detect_annotations(table: Table) -> Table:
    """Return an `AnnotationTable` if `table` has the columns of an export."""
    is_export = {"annotation_id", "created_at"} <= set(table.header)
    has_tasks = any(column in table.header for column in _TASK_ID_COLUMNS)
    return AnnotationTable(**vars(table)) if is_export and has_tasks else table


def read_label_studio(path: DataPath, text: str) -> Table:
    """Read Label Studio's JSON export, or a list of flat objects such as its JSON-MIN."""
    tasks = parse_json(path, text)
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise CoteachError(f"{path} is neither COCO with boxes, nor a list of tasks or rows")
    try:
        controls = list_controls(tasks)
        records = [
            _flatten_annotation(task, annotation, controls) if is_task(task) else task
            for task, annotation in iterate_annotations(tasks)
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise CoteachError(f"{path} is not a valid Label Studio export") from error
    return detect_annotations(build_record_table(path, records))


def is_task(item: JsonObject) -> bool:
    return isinstance(item.get("data"), dict)


def iterate_annotations(tasks: Sequence[JsonObject]) -> Iterator[tuple[JsonObject, JsonObject]]:
    """Yield the task and the annotation of each row. The annotation is empty if there is none.
    Predictions and cancelled annotations are ignored."""
    for task in tasks:
        annotations = (task.get("annotations") or ()) if is_task(task) else ()
        for annotation in [a for a in annotations if not a.get("was_cancelled")] or [{}]:
            yield task, annotation


def list_controls(tasks: Sequence[JsonObject]) -> dict[str, str]:
    """Return the column of each `Choices` control. Several keep their names, and one is `label`."""
    names = dict.fromkeys(
        result.get("from_name", "label")
        for _, annotation in iterate_annotations(tasks)
        for result in annotation.get("result") or ()
        if "choices" in result.get("value", ())
    )
    return {name: name if len(names) > 1 else "label" for name in names}


def _flatten_annotation(
    task: JsonObject, annotation: JsonObject, controls: dict[str, str]
) -> JsonObject:
    record: JsonObject = {}

    def add_cell(section: str, key: str, value: Any) -> None:
        is_taken = key in record or key in controls.values()
        is_nested = isinstance(value, dict) or (isinstance(value, list) and len(value) > 1)
        record[f"{section}.{key}" if is_taken else key] = (
            json.dumps(value, ensure_ascii=False) if is_nested else value
        )

    has_one_input = len(task["data"].keys() - set(OUTPUT_COLUMNS)) == 1
    for key, value in task["data"].items():
        add_cell("data", "image" if has_one_input and key not in OUTPUT_COLUMNS else key, value)
    record |= dict.fromkeys(controls.values())
    answers = defaultdict(list)
    for result in annotation.get("result") or ():
        name, value = result.get("from_name", "label"), result.get("value", {})
        if "rectanglelabels" in value:
            raise CoteachError("for boxes, export the Label Studio project as COCO, VOC or YOLO")
        if "choices" in value:
            record[controls[name]] = value["choices"]
        elif value:
            answers[name].append(next(iter(value.values())) if len(value) == 1 else value)
    for name, values in answers.items():
        add_cell("answer", name, values[0] if len(values) == 1 else values)
    if user := annotation.get("completed_by"):
        record["annotator"] = user.get("email") or user["id"] if isinstance(user, dict) else user
    if "id" in task:  # Without an `image` column, one called `id` would be taken for the images.
        record["id" if "image" in record and "id" not in record else "task_id"] = task["id"]
    if task.get("meta"):
        add_cell("task", "meta", task["meta"])
    record["annotation_id"] = annotation.get("id")
    for key in _ANNOTATION_KEYS:
        add_cell("annotation", key, annotation.get(key))
    return record
