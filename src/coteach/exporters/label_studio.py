"""A run's images as Label Studio tasks, with its suggestions as their predictions."""

import base64
import json
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from coteach.data.images import ValueRanges, make_thumbnail
from coteach.decisions.table import TASK_NAME_KEY
from coteach.errors import CoteachError, UnreadableImageError, format_parameter
from coteach.files import write_file
from coteach.parallel import map_ordered
from coteach.progress import logger
from coteach.storage.findings import Findings

EMBEDDED_SIDE = 384  # A larger image could exceed the field limit of a CSV export.


def write_tasks(
    findings: Findings, rows: list[int], out: Path, image_url: str | None, value_ranges: ValueRanges
) -> int:
    """Also writes the labelling configuration, beside `out`. Returns the number of tasks."""
    if out.suffix != ".json":
        raise CoteachError(
            f"{format_parameter('out')} must name a file that ends in .json, not {out}"
        )
    if taken := [path for path in (out, out.with_suffix(".xml")) if path.exists()]:
        raise CoteachError(f"{taken[0]} already exists; choose another {format_parameter('out')}")

    def build_task(row: int) -> dict[str, Any] | None:
        name, source = findings.get_cell("image", row), findings.get_source(row)
        url = f"{image_url}{quote(name)}"
        if image_url is None or source.box or source.column or source.length or source.extent:
            try:
                thumbnail = make_thumbnail(source, EMBEDDED_SIDE, value_ranges)
            except UnreadableImageError as error:
                logger.warning(f"Skipped {name}: {error}")
                return None
            url = f"data:image/jpeg;base64,{base64.b64encode(thumbnail).decode()}"
        label, suggested = (findings.get_cell(column, row) for column in ("label", "suggested"))
        value = {"choices": [findings.classes[suggested]]}
        result = {"from_name": "label", "to_name": "image", "type": "choices", "value": value}
        prediction = {
            "model_version": "coteach",
            "score": findings.get_cell("p_suggested", row),
            "result": [result],
        }
        data = {"image": url, TASK_NAME_KEY: name, "given_label": [*findings.classes, ""][label]}
        return {"data": data, "predictions": [prediction] * (suggested >= 0)}

    tasks = list(filter(None, map_ordered(build_task, rows)))
    if rows and not tasks:
        raise CoteachError(
            f"none of the {len(rows):,} images can be read, such as "
            f"{findings.get_source(rows[0]).path}; restore the data there, or audit it again"
        )
    write_file(out.with_suffix(".xml"), _format_configuration(findings))
    write_file(out, json.dumps(tasks))
    return len(tasks)


def _format_configuration(findings: Findings) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Header", value="Labelled as: $given_label")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    choices = ElementTree.SubElement(view, "Choices", name="label", toName="image")
    for name in dict.fromkeys([*findings.classes, "drop"]):
        ElementTree.SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
