"""The split that a cell, a directory or a file name denotes."""

import re
from collections.abc import Collection

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    # An `eval` set may be the test set, so it must not influence training.
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
SPLITS = SPLIT_WORDS | {"noisy_train": "train", "clean_val": "val", "clean_test": "test"}
# Directories whose names give neither a class nor a split.
CONTAINER_NAMES = {"images", "image", "imgs", "img", "jpegimages", "photos", "data"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_JOINED_WORDS = re.compile(rf"(?i)({'|'.join(SPLIT_WORDS)})(?=(set|data|images|imgs|labels)\b)")


def split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(_JOINED_WORDS.sub(r"\1 ", name))]


def parse_split(name: str) -> tuple[str, tuple[str, ...]] | None:
    """Return the split in a name such as `train2017` or `trainLabels`, and its other words."""
    words = split_words(name)
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return (
        (splits.pop(), tuple(w for w in words if w not in SPLIT_WORDS))
        if len(splits) == 1
        else None
    )


def find_split(name: str) -> str | None:
    return parsed[0] if (parsed := parse_split(name)) else None


def match_split_names(names: Collection[str]) -> dict[str, str]:
    """Map the names that are splits to their split. `train_images` is one beside `test_images`,
    since they differ in the split alone. `train_station` beside `test_tube` is not."""
    exact = {name: SPLITS[name.lower()] for name in names if name.lower() in SPLITS}
    if len(set(exact.values())) > 1:
        return exact
    parsed = {name: result for name in names if (result := parse_split(name))}
    # Numbers are ignored, as in `train2014` beside `test2015`.
    stems = {
        name: [word for word in words if not word.isdigit()] for name, (_, words) in parsed.items()
    }
    return exact | {
        name: split
        for name, (split, _) in parsed.items()
        if any(stems[name] == stems[other] and split != parsed[other][0] for other in parsed)
    }
