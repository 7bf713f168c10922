"""Upgrades of `run.json`, one format version at a time. They apply in memory, on reading.

A migration describes a released format, so it must not depend on code that may change.
"""

from collections.abc import Callable
from typing import Any

StoredRecord = dict[str, Any]

_TWO_NETWORK_METHODS = {
    *("auto", "decoupling", "coteaching", "coteaching-plus", "jocor", "divide-mix", "ensemble"),
    *("nested-coteaching", "ce-coteaching", "dropout-coteaching"),
}
_REGULARISERS = {
    **dict.fromkeys(["auto", "nested", "nested-coteaching"], "nested"),
    **dict.fromkeys(["dropout", "dropout-coteaching"], "dropout"),
}


def _upgrade_format_1(record: StoredRecord) -> StoredRecord:
    """Format 1 implied the model's structure by its resolved settings, and stored no digests."""
    settings = record["settings"]
    copied = ("pretrained", "channels", "sigma", "dropout", "classifier_bias")
    spec = {name: settings[name] for name in copied} | {
        "mode": "finetune" if settings["finetune"] else "frozen",
        "network_count": 2 if settings["method"] in _TWO_NETWORK_METHODS else 1,
        "class_count": len(record["classes"]),
        "regulariser": _REGULARISERS.get(settings["method"], "none"),
    }
    data = record["data"] | {"has_digests": False}
    return record | {"model": spec, "graph_data_sha256": None, "data": data}


def _upgrade_format_2(record: StoredRecord) -> StoredRecord:
    """Format 2 kept its decisions in the user's home, so it belongs to no project yet."""
    return record | {"decisions": None}


# By the version that each upgrades from.
MIGRATIONS: dict[int, Callable[[StoredRecord], StoredRecord]] = {
    1: _upgrade_format_1,
    2: _upgrade_format_2,
}


def migrate_record(record: StoredRecord) -> StoredRecord:
    while (version := record["format_version"]) in MIGRATIONS:
        record = MIGRATIONS[version](record) | {"format_version": version + 1}
    return record
