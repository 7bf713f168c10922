"""One bar for a whole command, with the time left."""

import itertools
import re

import pytest

import coteach
from coteach import progress


def test_the_time_left_covers_the_later_steps(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", itertools.count(step=10).__next__)
    with progress.open_bar() as bar:
        progress.expect_work(100 * 1 + 20 * 5)
        with progress.show_bar("First", 100, item_cost=1) as advance:
            advance(50)  # at 20, after 10 seconds
            assert bar.end_time == pytest.approx(20 + 150 / 5)
            advance(50)
        with progress.show_bar("Second", 20, item_cost=5) as advance:
            advance(5)  # at 50
            assert (bar.title, bar.end_time) == ("Second", pytest.approx(50 + 30))


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.2, "1 s"), (89, "89 s"), (200, "3 min"), (7260, "2 h 1 min")]
)
def test_durations_are_rounded(seconds, expected):
    assert progress.format_duration(seconds) == expected


def test_a_run_draws_one_bar_in_users_words(few_photos, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coteach.train(few_photos, tmp_path / "run", epochs=1, **tiny)
    drawn = capsys.readouterr().err
    assert drawn.count("\x1b[?25l") == 1  # Each bar hides the cursor once.
    assert "Writing the results" in drawn and not re.search(r"stage\d", drawn)
