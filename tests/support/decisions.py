"""Decisions made as the page makes them, and what a run would do with them."""

import numpy as np

import coteach
from coteach.config.loading import load_settings
from coteach.data.listing import ReadOptions
from coteach.decisions.editor import Choice
from coteach.pipeline.prepare import prepare_data
from coteach.pipeline.read import read_data
from coteach.review.session import Session
from support import CLASSES, save_image, write_table


def open_session(run, sample_size=0):
    session = Session(run.directory, run.findings, sample_size)
    session.prepare()
    return session


def decide(run, choices, sample_size=0):
    """A choice is a class, "drop" or "withdraw"."""
    session, actions = open_session(run, sample_size), {"drop": "drop", "withdraw": ""}
    for image, choice in choices.items():
        action = actions.get(choice, "label")
        session.save_choices([Choice(image, action, choice if action == "label" else "")])
    return session


def prepare(data, corrections=None, **settings):
    """The stage of a run that applies decisions."""
    settings = load_settings(**settings)
    return prepare_data(read_data(data, ReadOptions.from_settings(settings)), settings, corrections)


def get_reviewed(data, corrections=None, **settings):
    """The reviewed labels that a run would train with, and "" for each image that it would drop."""
    rows = prepare(data, corrections, **settings).dataset.listing.rows
    return {row.name: row.reviewed for row in rows if row.reviewed or "review" in row.problem}


def list_rows(data):
    return [(f"data/{p.parent.name}/{p.name}", p.parent.name) for p in sorted(data.glob("*/*"))]


def write_project(root, labels=None, true_classes=None):
    """A table of 90 images, with features. By default the first 9 labels are wrong."""
    labels = labels or [CLASSES[(index + (index < 9)) % 3] for index in range(90)]
    true_classes = np.arange(90) % 3 if true_classes is None else np.array(true_classes)
    names = [f"images/{index:02}.png" for index in range(90)]
    for index, name in enumerate(names):
        save_image(root / name, index % 3, index)
    write_table(root / "labels.csv", zip(names, labels, strict=True))
    noise = np.random.default_rng(0).normal(size=(90, 16))
    np.save(root / "features.npy", 6 * np.eye(16)[true_classes] + noise)
    return root


def audit_project(root, out=None, **options):
    return coteach.audit(f"{root}/labels.csv", out, features=f"{root}/features.npy", **options)
