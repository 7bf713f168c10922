"""Images of up to three colours, each of which is a tag."""

import numpy as np
from PIL import Image

from support import CLASSES, make_image, write_table


def write_tagged_images(root, count=160, first_seed=0):
    """Returns each image's true tags, by name."""
    root.mkdir(parents=True, exist_ok=True)
    true = {}
    for number in range(first_seed, first_seed + count):
        grey = np.random.default_rng(number).integers(90, 130, (4, 4, 3), np.uint8)
        image = Image.fromarray(grey).resize((32, 32), Image.Resampling.BICUBIC)
        kinds = [kind for kind in range(3) if number >> kind & 1]
        for kind in kinds:
            image.paste(make_image(kind, number, (16, 16)), (kind % 2 * 16, kind // 2 * 16))
        image.save(root / f"{number}.png")
        true[f"{number}.png"] = {CLASSES[kind] for kind in kinds}
    return true


def write_tagged_data(root):
    """Returns the true tags, and the pairs that `labels.csv` has wrong."""
    true = write_tagged_images(root, 200)
    wrong = {(f"{n}.png", "red") for n in range(3, 160, 18)} | {
        ("4.png", "green"),
        ("17.png", "blue"),
    }
    rows = [
        (
            name,
            ";".join(sorted(tags ^ {t for n, t in wrong if n == name})),
            "test" if index >= 160 else "train",
        )
        for index, (name, tags) in enumerate(true.items())
    ]
    write_table(root / "labels.csv", rows, ("image", "tags", "split"))
    return true, wrong
