"""Small detection data sets, in each format."""

import json

from PIL import Image

from coteach.data.listing import ReadOptions
from coteach.pipeline.read import read_data
from support import CLASSES, make_image
from support.archiving import encode_png

IMAGE_COUNT, SIZE = 30, (128, 64)
SUBSETS = ["default", "Test"]
EDGES = [(0, 0, 32, 32), (48, 16, 80, 48), (96, 32, 128, 64)]


def list_labels(number, is_noisy):
    labels = [(number + index) % 3 for index in range(3)]
    labels[1] = (labels[1] + (is_noisy and number % 4 == 0)) % 3
    return labels


def write_voc(root, labels):
    for number, row in labels.items():
        objects = "".join(
            f"\r\n\t<object><!-- <name>x</name> --><name>{CLASSES[label]}</name>"
            "<part><name>eye</name></part><bndbox>"
            + "".join(
                f"<{k}>{v}</{k}>"
                for k, v in zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
            )
            + "</bndbox></object>"
            for label, edges in zip(row, EDGES, strict=True)
        )
        size = "<size><width>128</width><height>64</height></size>" * (number % 2)
        (root / f"Annotations/{number}.xml").write_bytes(
            f"<annotation><note>é</note>{size}{objects}</annotation>".encode()
        )


def write_yolo(root, labels):
    (root / "data.yaml").write_text(f"names: {CLASSES}\n")
    for number, row in labels.items():
        lines = (
            f"{label} {(a + c) / 256} {(b + d) / 128}  0.250 0.5\r\n"
            if number % 2
            else f"{label} {a / 128} {b / 64} {c / 128} {b / 64} {c / 128} {d / 64}\n"
            for label, (a, b, c, d) in zip(row, EDGES, strict=True)
        )
        (root / f"labels/{number}.txt").write_bytes("".join(lines).encode())


def write_coco(root, labels):
    annotations = [
        {
            "id": 3 * number + index,
            "image_id": number,
            "category_id": 10 + label,
            "bbox": [*EDGES[index][:2], 32, 32.0],
        }
        for number, row in labels.items()
        for index, label in enumerate(row)
    ]
    images = [{"id": n, "file_name": f"{n}.png", "width": 128, "height": 64} for n in labels]
    categories = [{"id": 10 + n, "name": name} for n, name in enumerate(CLASSES)] + [
        {"id": 0, "name": "red"}
    ]
    content = {
        "info": {"year": 1},
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }
    (root / "annotations/instances.json").write_text(json.dumps(content))


def write_cvat(root, labels):
    images = "".join(
        f'\n<image id="{number}" name="{number}.png"'
        f' subset="{SUBSETS[number % 5 == 3]}"'
        ' width="128" height="64">'
        + "".join(
            f'<box note="label=\'a\' >" label="{CLASSES[label]}"'
            f' xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>'
            for label, (a, b, c, d) in zip(row, EDGES, strict=True)
        )
        + "</image>"
        for number, row in labels.items()
    )
    (root / "annotations.xml").write_text(
        f"<annotations><version>1.1</version>{images}</annotations>"
    )


FORMATS = {
    "cvat": (write_cvat, "images", "unused"),
    "voc": (write_voc, "JPEGImages", "Annotations"),
    "yolo": (write_yolo, "images", "labels"),
    "coco": (write_coco, "images", "annotations"),
}


def write_scenes(root, form, is_noisy):
    write, image_directory, label_directory = FORMATS[form]
    for name in (image_directory, label_directory):
        (root / name).mkdir(parents=True)
    for number in range(IMAGE_COUNT):
        scene = Image.new("RGB", SIZE, "grey")
        for kind, edges in zip(list_labels(number, False), EDGES, strict=True):
            scene.paste(make_image(kind, number), edges)
        scene.save(root / image_directory / f"{number}.png")
    write(root, {number: list_labels(number, is_noisy) for number in range(IMAGE_COUNT)})
    return root


def write_files(root, files):
    """Write text or bytes by relative path. None is a distinct 32x32 image."""
    for seed, (name, content) in enumerate(files.items()):
        content = encode_png(0, seed) if content is None else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def format_coco(boxes, size=(32, 32), **sections):
    """`boxes` holds a file name, a class index and edges for each annotation."""
    names = list(dict.fromkeys(name for name, _, _ in boxes))
    images = [
        {"id": index, "file_name": name, "width": size[0], "height": size[1]}
        for index, name in enumerate(names)
    ]
    annotations = [
        {"id": n, "image_id": names.index(name), "category_id": code, "bbox": [a, b, c - a, d - b]}
        for n, (name, code, (a, b, c, d)) in enumerate(boxes)
    ]
    categories = [{"id": code, "name": name} for code, name in enumerate(CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return json.dumps(content | sections)


def format_voc(label="red", edges=(0, 0, 16, 16), size=(32, 32), file_name=""):
    keys = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{key}>{edge}</{key}>" for key, edge in zip(keys, edges, strict=True))
    return (
        f"<annotation><filename>{file_name}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>{label}</name><bndbox>{box}</bndbox></object></annotation>"
    )


def read_boxes(path, **options):
    """Return the label, the split, and the problem or else the region, by row name."""
    return {
        row.name: (row.label, row.split, row.problem or parse_region(row.source.box))
        for row in read_data(path, ReadOptions(**options)).rows
    }


def parse_region(box):
    return tuple(map(float, box.split(",")))
