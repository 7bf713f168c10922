"""A result depends on the data, the settings and the project's files, and on nothing else."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from support import CLASSES, read_rows, run_cli, save_image, write_class_directories, write_table
from support.decisions import (
    audit_project,
    decide,
    get_reviewed,
    open_session,
    prepare,
    write_project,
)

import coteach
from coteach.decisions.editor import Choice
from coteach.decisions.log import LOG_NAME, find_log_path
from coteach.review import classes, screens
from coteach.review.queues import Query

FIXES = {f"images/{index:02}.png": CLASSES[index % 3] for index in range(9)}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("history", [True, False])
def test_an_unrelated_task_on_the_same_images_gets_no_decision(root, history):
    halves = [index // 45 for index in range(90)]
    write_project(root / "a")
    write_project(root / "b", [["indoor", "outdoor"][half] for half in halves], halves)
    audit_project("a", "a/run", corrections={"01.png": "drop", "02.png": "hexagon"})
    run = audit_project("b", "b/run", history=history)
    assert (run.classes, len(run.labels), run.suspects) == (["indoor", "outdoor"], 90, [])
    assert ("2 made for another set of labels" in run.summary()) == history
    assert not any(run.relabel("b/clean.csv").values())


@pytest.mark.parametrize("period", [2, 9])
def test_two_binary_tasks_share_no_decision(root, period):
    """With a period of 9 both are mostly 0, so that most of their labels are equal."""
    write_project(root / "a", [int(n % period == 0) for n in range(90)])
    write_project(root / "b", [int(n // 5 % period == 1) for n in range(90)])
    fixes = {f"{n:02}.png": str(n % 2) for n in range(1, 20, 3)}
    assert len(get_reviewed("a/labels.csv", fixes)) == 7
    assert get_reviewed("b/labels.csv") == {}


def test_a_run_without_history_uses_its_own_decisions_alone(root):
    audit_project(write_project(root), "first", corrections=FIXES)
    run = audit_project(root, "plain", history=False, corrections={"20.png": "drop"})
    decide(run, {"images/21.png": "blue"})
    assert run.relabel("clean.csv") == {"reviewed": 1, "model-labelled": 0, "dropped": 1}
    assert get_reviewed("labels.csv") == FIXES | {"images/21.png": "blue"}


def test_the_gate_judges_the_labels_that_the_data_has(root):
    write_project(root)
    for corrections in (None, dict(list(FIXES.items())[:4]), FIXES):
        run = audit_project(root, corrections=corrections)
        (violation,) = run.check(max_noise_rate=0.05)
        assert "About 10." in violation and not run.check(max_noise_rate=0.12)
        assert not corrections or f"{len(corrections)} of them already have a" in violation
    run.relabel("clean.csv")
    assert not coteach.audit("clean.csv", features="features.npy").check(max_noise_rate=0.02)


def test_a_row_deleted_in_a_moved_run_is_withdrawn(root):
    audit_project(write_project(root), "run", corrections={"00.png": "red", "01.png": "drop"})
    path = Path("run").rename("moved") / "corrections.csv"
    path.write_text("".join(line for line in path.open() if "01.png" not in line))
    assert coteach.load("moved").relabel("clean.csv")["dropped"] == 0
    assert get_reviewed("labels.csv") == {"images/00.png": "red"}


def test_a_moved_project_finds_its_data_and_its_decisions(root, monkeypatch):
    monkeypatch.chdir(write_project(root / "project"))
    audit_project(".", "../project/run", corrections={"00.png": "red"})
    monkeypatch.chdir(root)
    run = coteach.load(Path("project").rename("moved") / "run")
    assert run.export_tasks("tasks.json") == 8
    decide(run, {"images/01.png": "green"})
    assert run.relabel("moved/clean.csv")["reviewed"] == 2
    assert [path.parent.name for path in root.rglob(LOG_NAME)] == ["moved"]
    shutil.rmtree("moved/images")
    with pytest.raises(coteach.CoteachError, match="none of the 8 images can be read"):
        run.export_tasks("none.json")


def test_rows_without_images_keep_their_decisions_in_a_clone(root, monkeypatch):
    monkeypatch.chdir(write_project(root / "project"))
    shutil.rmtree("images")
    first = audit_project(".", corrections=FIXES)
    monkeypatch.chdir(shutil.copytree(root / "project", root / "elsewhere/clone"))
    second = audit_project(".")
    assert second.record.data.decisions == 9 and second.labels == first.labels


def test_a_deleted_log_is_reported_and_can_be_restored(root, caplog):
    run = audit_project(write_project(root), corrections=FIXES)
    Path(LOG_NAME).unlink()
    assert get_reviewed("labels.csv") == {} and f"{LOG_NAME} lacks" in caplog.text
    assert get_reviewed("labels.csv", run.directory / "corrections.csv") == FIXES
    assert get_reviewed("labels.csv") == FIXES


def test_decisions_that_git_has_discarded_do_not_return_through_their_run(root):
    run = audit_project(write_project(root), corrections={"00.png": "red"})
    committed = Path(LOG_NAME).read_bytes()
    decide(run, {"images/01.png": "green"})
    Path(LOG_NAME).write_bytes(committed)
    decide(run, {"images/02.png": "blue"})
    assert run.relabel("clean.csv")["reviewed"] == 2
    assert get_reviewed("labels.csv") == {"images/00.png": "red", "images/02.png": "blue"}


def test_a_run_that_is_copied_by_itself_keeps_its_decisions(root, monkeypatch):
    write_project(root / "data")
    (first := root / "first").mkdir()
    monkeypatch.chdir(first)
    run = audit_project(root / "data", corrections=FIXES)
    copy = shutil.copytree(run.directory, root / "second/run")
    shutil.rmtree(first)
    monkeypatch.chdir(copy.parent)
    assert coteach.load(copy).relabel("clean.csv")["reviewed"] == 9


@pytest.mark.parametrize("options", [{"history": False}, {"decisions": "other.csv"}])
def test_a_run_that_replaces_another_takes_none_of_its_decisions(root, options):
    audit_project(write_project(root), "run", corrections=FIXES)
    run = audit_project(root, "run", overwrite=True, **options)
    assert run.relabel("clean.csv")["reviewed"] == 0 and get_reviewed("labels.csv") == FIXES


def test_a_deleted_row_can_be_put_back_and_is_followed_in_another_project(root):
    path = audit_project(write_project(root), corrections=FIXES).directory / "corrections.csv"
    content = path.read_text()
    for text, count in ((content, 9), (content[: content.index("images/08")], 8), (content, 9)):
        path.write_text(text)
        assert len(get_reviewed("labels.csv")) == count
        assert len(get_reviewed("labels.csv", path, decisions="other.csv")) == count


def test_the_first_decision_creates_the_log_above_its_run(root, monkeypatch):
    (write_project(root) / "notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    run = audit_project("..", "../runs/first")
    monkeypatch.chdir(root)
    decide(run, {"images/00.png": "red"})
    assert get_reviewed("labels.csv") == {"images/00.png": "red"}


@pytest.mark.parametrize("history", [True, False])
def test_a_run_is_repeated_from_another_directory(root, monkeypatch, history):
    monkeypatch.chdir(write_project(root / "project"))
    run = audit_project(".", corrections=FIXES, history=history)
    monkeypatch.chdir(root)
    command = "audit", "--config", run.directory / "run.json", "--out", "repeated"
    assert "pass --features" in run_cli(*command, ok=False).stderr
    run_cli(*command, "--features", "project/features.npy")
    assert coteach.load("repeated").labels == run.labels


def test_the_gate_sees_the_leaks_and_the_mistakes_that_decisions_hide(data, audit):
    write_class_directories(Path("splits/train"), 20)
    write_class_directories(Path("splits/test"), 3, 0, first_seed=500)
    shutil.copy("splits/test/red/0-0.png", "splits/train/red/leak.png")
    limits = {"max_leak_count": 0, "max_noise_rate": 0.18}
    run = audit("splits")
    _, leak_violation = run.check(**limits)
    session = decide(run, {"train/red/leak.png": "drop"})
    session.save_choices([classes.build_rename_choice(session, "blue", "green")])
    decided = audit("splits")
    assert decided.record.decisions.given_noise_rates["train"] == pytest.approx(run.noise_rate)
    noise_violation, *others = decided.check(**limits)
    assert float(noise_violation.split()[1].rstrip("%")) >= round(100 * run.noise_rate, 1)
    assert others == [leak_violation]


def test_a_read_only_log_applies_and_stays_as_it_is(root, monkeypatch, caplog):
    assert get_reviewed(write_project(root) / "labels.csv", FIXES) == FIXES
    content = Path(LOG_NAME).read_bytes()
    monkeypatch.setattr("os.access", lambda path, _: Path(path).name != LOG_NAME)  # also for root
    assert get_reviewed("labels.csv", {"20.png": "drop"}) == FIXES | {"images/20.png": ""}
    assert Path(LOG_NAME).read_bytes() == content and "Cannot write to" in caplog.text


def test_a_run_records_exactly_the_decisions_that_it_applied(root):
    run = audit_project(write_project(root), corrections={"00.png": "red"})
    decide(run, {"images/01.png": "green", "images/00.png": "withdraw"})
    applied = run.directory / "applied-decisions.csv"
    assert audit_project(root, decisions=applied).labels == run.labels
    assert str(root) not in Path(LOG_NAME).read_text() + applied.read_text()


def test_the_log_is_found_up_to_a_git_root_and_never_in_the_home_directory(root, monkeypatch):
    monkeypatch.setenv("HOME", str(home := root / "home"))
    monkeypatch.setenv("USERPROFILE", str(home))
    (inner := home / "work/repository/a/b").mkdir(parents=True)
    (home / LOG_NAME).touch()
    assert find_log_path(inner) == inner / LOG_NAME and find_log_path(home) == home / LOG_NAME
    (home / "work" / LOG_NAME).touch()
    assert find_log_path(inner) == home / "work" / LOG_NAME
    (home / "work/repository/.git").mkdir()
    assert find_log_path(inner) == inner / LOG_NAME
    (home / "work/repository" / LOG_NAME).touch()
    assert find_log_path(inner) == home / "work/repository" / LOG_NAME


def test_no_log_is_created_before_the_first_decision(root):
    open_session(run := audit_project(write_project(root)))
    assert run.summary() and not list(root.glob("*coteach-decisions*"))


def test_a_changed_image_is_named_and_its_near_duplicate_is_offered_again(data, audit):
    decide(audit(data), {"green/0-0.png": "red", "green/0-5.png": "red"})
    Image.open(data / "green/0-0.png").save(data / "green/0-0.jpg", quality=85)
    (data / "green/0-0.png").unlink()
    save_image(data / "green/0-5.png", 1, 777)
    run = audit(data)
    assert "2 whose image has changed ('green/0-0.jpg', 'green/0-5.png')" in run.summary()
    session = open_session(run)
    assert screens.build_screen(session, Query("changed"))["total"] == 1
    (item,) = screens.build_screen(session, Query("changed", limit=5))["items"]
    assert (item["image"], item["suggested"]) == ("green/0-0.jpg", "red")
    decide(run, {"green/0-0.jpg": "red"})
    assert list(prepare(data).decisions.resolution.changed) == ["green/0-5.png"]


@pytest.mark.parametrize("is_retrained", [False, True])
def test_keep_survives_the_withdrawal_of_a_merge(data, audit, is_retrained):
    session = open_session(run := audit(data))
    session.save_choices([merge := classes.build_rename_choice(session, "blue", "green")])
    session = decide(audit(data) if is_retrained else run, {"blue/2-1.png": "green"})
    assert get_reviewed(data) == {"blue/2-1.png": "green"}
    session.save_choices([Choice(merge.image, "", renamed_class="blue")])
    assert get_reviewed(data) == {"blue/2-1.png": "blue"}


def test_a_spot_check_follows_renames_and_moves_and_stays_unfinished(data, audit):
    def list_sample(run):
        session = open_session(run, 20)
        return [run.findings.get_cell("image", row) for row in session.sample_rows]

    sample = list_sample(run := audit(data))
    decide(run, {name: CLASSES[int(Path(name).name[0])] for name in sample[:15]}, 20)
    for old, new in (("red", "scarlet"), ("green", "red"), ("blue", "green")):
        (data / old).rename(data / new)
    renamed = audit(data.rename("moved"))
    before, after = run.spot_check(), renamed.spot_check()
    assert (after.images, after.noise_rate) == (15, before.noise_rate)
    assert (
        before.noise_rate.estimate > 0 and after.accuracy.estimate >= before.accuracy.estimate > 0.9
    )
    assert [Path(name).name for name in list_sample(renamed)] == [Path(n).name for n in sample]
    assert "stopped after 15 of 20 images" in (renamed.directory / "report.html").read_text()


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", *identity, "-C", directory, *arguments], check=True, capture_output=True)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_two_clones_merge_their_decisions_and_train_the_same_model(root, tiny, monkeypatch):
    def train_in(directory, **options):
        monkeypatch.chdir(directory)
        return coteach.train("data", **tiny, epochs=2, stage2_epochs=1, **options)

    write_class_directories((first := root / "first") / "data", per_class=12)
    (first / ".gitignore").write_text("runs/\n")
    write_table(first / "fixes.csv", [("green/0-10.png", "red")])
    for arguments in (["init", "-b", "main"], ["add", "-A"], ["commit", "-m", "Add the data"]):
        run_git(first, *arguments)
    run_git(root, "clone", first, second := root / "deeper/second")
    choices = {"green/0-0.png": "red", "red/0-1.png": "blue", "red/2-0.png": "drop"}
    decide(train_in(first, corrections="fixes.csv"), choices)
    decide(
        train_in(second, corrections="fixes.csv"), {"red/0-1.png": "red", "blue/1-0.png": "green"}
    )
    for clone in (first, second):
        run_git(clone, "add", "-A")
        run_git(clone, "commit", "-m", "Review")
    run_git(first, "branch", "before")
    run_git(first, "pull", "--no-rebase", "--no-edit", second, "main")
    run_git(second, "pull", "--no-rebase", "--no-edit", first, "before")
    assert (first / LOG_NAME).read_text() != (second / LOG_NAME).read_text()  # in their order
    runs = [train_in(clone, corrections="fixes.csv") for clone in (first, second)]
    assert runs[0].record.data.decisions == 5 and get_reviewed("data")["red/0-1.png"] == "red"

    run_cli("train", "--config", runs[1].directory / "run.json", "--out", "runs/repeated")
    for name in ("labels.csv", "model.onnx"):
        directories = [runs[0].directory, runs[1].directory, Path("runs/repeated")]
        assert len({(directory / name).read_bytes() for directory in directories}) == 1
    assert json.loads(Path("runs/repeated/run.json").read_text())["given_settings"]["epochs"] == 2
    assert len(read_rows("runs/repeated/corrections.csv")) == 5
