"""Mutated parser inputs. For a long run: `python tests/support/fuzzing.py SECONDS_EACH`."""

import contextlib
import json
import struct
import sys
import tempfile
import time
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import coteach
from coteach.decisions.table import CorrectionsFormatter, match_names, open_corrections
from coteach.decisions.table import parse_corrections as parse_table
from coteach.report.summary import format_review_summary, format_summary
from coteach.storage.reading import parse_record

RECORD = (Path(__file__).parents[1] / "fixtures/format-1/frozen/run.json").read_bytes()
SPECIAL_BYTES = st.sampled_from(
    [
        b'"',
        b"\n",
        b"\r",
        b",",
        b";",
        b" ",
        b"\0",
        b"\xff",
        b"-1",
        b"1e999",
        b"null",
        b"[",
        "²".encode(),
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=4,
)


@st.composite
def draw_mutation(draw, sample):
    for _ in range(draw(st.integers(0, 4))):
        start, new = draw(st.integers(0, len(sample))), draw(SPECIAL_BYTES | st.binary(max_size=6))
        sample = sample[:start] + new + sample[start + draw(st.sampled_from([0, len(new), 5])) :]
    return sample


@st.composite
def draw_changed_record(draw):
    record = json.loads(RECORD)
    part = draw(
        st.sampled_from([record, *(value for value in record.values() if isinstance(value, dict))])
    )
    key = draw(st.sampled_from(sorted(part)))
    part.pop(key) if draw(st.booleans()) else part.update({key: draw(JSON)})
    return json.dumps(record).encode()


def parse_animal10n(content, directory):
    (directory / "data_batch_1.bin").write_bytes(content)
    coteach.inspect(directory / "data_batch_1.bin", decode_all=True)


CLOTHING1M = {
    "category_names_eng.txt": b"Shirt\nDown Coat\n",
    "noisy_label_kv.txt": b"images/0/a,b.jpg 0\nimages/1/c.jpg 1\n",
    "clean_label_kv.txt": b"images/1/c.jpg 0\n",
    "noisy_train_key_list.txt": b"images/0/a,b.jpg\n",
    "clean_val_key_list.txt": b"images/1/c.jpg\n",
    "clean_test_key_list.txt": b"",
}


def parse_clothing1m(changed, directory):
    (directory / "lists").mkdir(exist_ok=True)
    for name, content in (CLOTHING1M | dict([changed])).items():
        (directory / "lists" / name).write_bytes(content)
    coteach.inspect(directory / "lists")


def parse_run_json(content, directory):
    record = parse_record(content, directory / "run.json")
    (directory / "corrections.csv").touch()
    format_summary(directory, record, None)
    format_review_summary(directory, record, None)


def parse_corrections(content, directory):
    (directory / "c.csv").write_bytes(content)
    decisions = parse_table(open_corrections(directory / "c.csv"))
    match_names({d.image for d in decisions}, ["a/1.png", "b/1.png"])
    CorrectionsFormatter().format_table(decisions).encode()


TARGETS = {
    "ANIMAL-10N records": (
        st.integers(0, 12).flatmap(
            lambda label: draw_mutation(2 * (struct.pack(">II", 7, label) + bytes(12288)))
        ),
        parse_animal10n,
    ),
    "Clothing1M lists": (
        st.one_of(st.tuples(st.just(n), draw_mutation(c)) for n, c in CLOTHING1M.items()),
        parse_clothing1m,
    ),
    "run.json": (draw_mutation(RECORD) | draw_changed_record(), parse_run_json),
    "corrections": (
        draw_mutation(b'image,label,action,note\na/1.png,\'=x,label,"a,b"\n1.png,,drop,\n'),
        parse_corrections,
    ),
}


def fuzz_parser(inputs, parse, seconds):
    tried, deadline = [], time.monotonic() + seconds

    @settings(
        max_examples=1000, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(inputs)
    def feed(content):
        tried.append(None)
        with contextlib.suppress(coteach.CoteachError):
            parse(content, Path(directory))

    with tempfile.TemporaryDirectory() as directory:
        while time.monotonic() < deadline:
            feed()
    return len(tried)


if __name__ == "__main__":
    for name, target in TARGETS.items():
        print(
            f"{name}: {fuzz_parser(*target, float(sys.argv[1])):,} inputs, only our own errors",
            flush=True,
        )
