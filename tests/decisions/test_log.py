"""The text of the log, the agreement of tasks, and concurrent writers."""

import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until

from coteach import CoteachError
from coteach.decisions.decision import Decision
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import DecisionLog
from coteach.decisions.log_format import HEADER, Entries, format_entries, parse_entries
from coteach.decisions.resolution import Resolver
from coteach.decisions.task import Task

START = datetime(2027, 1, 1, tzinfo=UTC)
TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from("%,\"'=\r\n"), max_size=8)


def create_images(labels):
    digests = [random.Random(row).randbytes(16) for row in range(len(labels))]
    names = [f"{row}.png" for row in range(len(labels))]
    return ImageIndex(names, digests, list(labels), [False] * len(labels))


def create_decision(images, row, label, second=0):
    time = START + timedelta(seconds=second)
    return images.identify(Decision("", label, time=time), row).assign_id()


def resolve_labels(log, images):
    return {d.image: d.label for d in Resolver(log, images).resolve().latest.values()}


@given(TEXT, TEXT, st.dictionaries(TEXT, TEXT, max_size=2))
def test_a_row_is_one_line_that_reads_back_unchanged(name, label, notes):
    decision = Decision(f"é{name}".replace(":", ""), label, digest=b"1", time=START, notes=notes)
    entries = Entries([decision.assign_id()], [Task("t1", {label: [b"12345"]})])
    text = format_entries(entries)
    assert text.count("\n") == 2 and "\r" not in text
    for content in (text, "\ufeff" + text.replace("\n", "\r\n")):
        assert parse_entries(content.encode(), Path()) == entries


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_the_lines_and_conflict_markers_change_nothing(seed, tmp_path):
    generator, images = random.Random(seed), create_images("abc" * 10)
    log, expected = DecisionLog(path := tmp_path / "log.csv"), {}
    for second in range(40):
        decision = create_decision(images, generator.randrange(8), generator.choice("abc"), second)
        log.append([decision], [images.task])
        expected[decision.image] = decision.label
        if generator.random() < 0.3:
            log.append([Resolver(log, images).build_withdrawal(decision)])
            del expected[decision.image]
    lines = [*path.read_text().splitlines() * 2, "<<<<<<< HEAD", "=======", ">>>>>>> other", ""]
    generator.shuffle(lines)
    path.write_text("\n".join(lines))
    assert resolve_labels(DecisionLog(path), images) == expected
    log.append([create_decision(images, 20, "a")])  # It notices that the file was replaced.
    assert resolve_labels(log, images) == expected | {"20.png": "a"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2,d1,label", "line 2 of .*format version 2; upgrade coteach"),
        ("image,label", "line 2 of .*not a row of a coteach decision log"),
        ("1,d1,label,a,b,c,review,yesterday,,,,,,,", "line 2 of .*yesterday"),
        ('1,d1,label,a,b,c,review,2027-01-01,,,,,,,"{""copy_count"":[]}"', "invalid details"),
    ],
)
def test_a_damaged_log_is_refused_with_its_line(line, message, tmp_path):
    (path := tmp_path / "log.csv").write_text(f"{HEADER}\n{line}\n")
    with pytest.raises(CoteachError, match=message):
        DecisionLog(path)


@pytest.mark.parametrize("seed", range(20))
def test_decisions_follow_any_renaming_and_no_other_labelling(seed):
    generator = random.Random(seed)
    classes = list(map(str, range(generator.choice([2, 3, 10]))))
    weights = [generator.uniform(1, 10) for _ in classes]
    labels = generator.choices(classes, weights, k=3000)
    images, log = create_images(labels), DecisionLog(None)
    decided = {row: generator.choice(classes) for row in range(30)}
    log.append([create_decision(images, *item) for item in decided.items()], [images.task])

    names = dict(zip(classes, generator.sample(classes, len(classes)), strict=True))
    edited = [
        generator.choice(classes) if row >= 30 and generator.random() < 0.03 else label
        for row, label in enumerate(labels[:1000])
    ]
    expected = {f"{row}.png": names[label] for row, label in decided.items()}
    assert resolve_labels(log, create_images([names[label] for label in edited])) == expected
    assert resolve_labels(log, create_images(generator.choices(classes, weights, k=3000))) == {}


def test_a_withdrawal_leaves_the_decision_of_another_clone(tmp_path):
    images, logs = create_images("abc" * 10), [DecisionLog(tmp_path / name) for name in "ab"]
    logs[0].append([create_decision(images, 0, "b")], [images.task])
    logs[1].append([later := create_decision(images, 0, "c", 1)], [images.task])
    logs[1].append([Resolver(logs[1], images).build_withdrawal(later)])
    (tmp_path / "merged").write_text("".join(log.path.read_text() for log in logs))
    assert resolve_labels(DecisionLog(tmp_path / "merged"), images) == {"0.png": "b"}


def test_a_correlated_task_with_other_class_names_is_another_task():
    images, log = create_images(["person", "none"] * 50), DecisionLog(None)
    log.append([create_decision(images, 1, "person")], [images.task])
    faces = ["face" if row % 2 == 0 and row > 20 else "no face" for row in range(100)]
    assert resolve_labels(log, create_images(faces)) == {}


WRITER = """
import sys
from datetime import UTC, datetime
from pathlib import Path
from coteach.decisions.decision import Decision
from coteach.decisions.log import DecisionLog
log = DecisionLog(Path(sys.argv[1]))
for number in range(2000):
    digest = f"{sys.argv[2]} {number}".encode()
    decision = Decision("a.png", "a", digest=digest, time=datetime.now(UTC)).assign_id()
    log.append([decision])
    print(decision.id, flush=True)
"""


def test_simultaneous_writers_that_are_killed_lose_nothing(tmp_path):
    path, outputs = tmp_path / "log.csv", [tmp_path / f"{number}.txt" for number in range(3)]
    processes = []
    for output in outputs:
        with output.open("w") as file:
            command = [sys.executable, "-c", WRITER, path, output.stem]
            processes.append(subprocess.Popen(command, stdout=file))
    for process, output in zip(processes, outputs, strict=True):
        wait_until(lambda output=output: len(output.read_text().split()) >= 30)
        process.kill()
        process.wait()
    saved = {line for output in outputs for line in output.read_text().split()}
    assert saved <= DecisionLog(path).ids and len(saved) >= 90
