"""Small detection data sets, in each format."""

import json

from PIL import Image

from support import CLASSES, make_image

IMAGE_COUNT, SIZE = 30, (128, 64)
EDGES = [(0, 0, 32, 32), (48, 16, 80, 48), (96, 32, 128, 64)]


def list_labels(number, is_noisy):
    labels = [(number + place) % 3 for place in range(3)]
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
            "id": 3 * number + place,
            "image_id": number,
            "category_id": 10 + label,
            "bbox": [*EDGES[place][:2], 32, 32.0],
        }
        for number, row in labels.items()
        for place, label in enumerate(row)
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


FORMATS = {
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
