"""Tables as other tools write them."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from support import CLASSES, make_image


def write_hugging_face_table(path, count=45):
    def make_cell(number):
        buffer = io.BytesIO()
        make_image(number % 3, number).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": f"{number // 2}.png" if number > 1 else None}

    labels = [-1, 2] + [number % 3 for number in range(2, count)]
    metadata = {"info": {"features": {"label": {"names": CLASSES, "_type": "ClassLabel"}}}}
    table = pa.table(
        {"image": [make_cell(n) for n in range(count)], "label": labels, "extra": range(count)}
    )
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(metadata)}),
        path,
        row_group_size=7,
    )
    return path
