"""The review server without a browser: access, concurrent writers, renames and re-ranking."""

import http.client
import json
import os
import random
import shlex
import shutil
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from support import make_blobs, read_rows, wait_until, write_table
from support.review import FINCH, NAMES, WREN, Server, read_decisions

import coteach
from coteach.decisions.editor import Choice
from coteach.review.classes import build_rename_choice
from coteach.review.estimates import estimate_noise
from coteach.review.queues import Query
from coteach.review.screens import build_screen
from coteach.review.session import Session


def open_session(directory):
    session = Session(directory, coteach.load(directory).findings)
    session.prepare()
    return session


def list_rows(session, **query):
    session.refresh()
    return [item["row"] for item in build_screen(session, Query(**query))["items"]]


def test_only_the_page_with_the_token_is_answered(review_run, start_server, tmp_path):
    opened = tmp_path / "opened"
    script = f"import sys, os; open({f'{opened}.tmp'!r}, 'w').write(sys.argv[1]); "
    script += f"os.rename({f'{opened}.tmp'!r}, {str(opened)!r})"
    browser = shlex.join([sys.executable, "-c", script, "%s"])
    server = start_server(
        review_run, "--browser", server_type=Server, env=os.environ | {"BROWSER": browser}
    )
    address, run = urlsplit(server.address), server.get("overview")["run"]

    def send_request(path, body=None, root=address.path, **headers):
        connection = http.client.HTTPConnection(address.netloc)
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        connection.request(
            "POST" if body else "GET", root + path, body and json.dumps(body), headers
        )
        return connection.getresponse()

    choice = {"image": "train/loose.png", "action": "label", "label": "plain"}
    decisions, body, image = f"api/{run}/decisions", {"choices": [choice]}, f"images/{run}/small/0"
    assert address.hostname == "127.0.0.1" and send_request(image).status == 200
    for root in ("/", f"{address.path[:-2]}/"):
        responses = [send_request(path, root=root) for path in ("", "api/overview", image)]
        assert {r.status for r in [*responses, send_request(decisions, body, root)]} == {403}
    assert send_request("api/overview", Host=f"rebound.invalid:{address.port}").status == 403
    assert send_request(image, Sec_Fetch_Site="cross-site").status == 403
    assert send_request(decisions, body, Origin="http://other.invalid").status == 403
    assert send_request(decisions, body, Content_Type="text/plain").status == 403
    assert send_request("api/another/decisions", body).status == 409
    for bad in ([choice | {"image": "none.png"}], [choice | {"label": "none"}], 7):
        assert send_request(decisions, {"choices": bad}).status == 400
    for path in (f"images/{run}/small/999", "../server.py", "run.json"):
        assert send_request(path).status == 404
    assert not read_decisions(review_run) and send_request(decisions, body).status == 200

    wait_until(opened.exists, server.process)  # The browser's command line is public.
    launch = urlsplit(opened.read_text()).path
    assert launch != address.path
    assert send_request("", root=launch).headers["location"] == address.path
    assert send_request("", root=launch).status == 403


def test_two_servers_deciding_at_random_overwrite_nothing(review_run, start_server):
    images = [row.image for row in coteach.load(review_run).labels if "-1" not in row.image][:30]

    def decide_images(server):
        saved = {}
        for image in random.sample(images, len(images)):
            choice = {"image": image, "action": "label", "label": random.choice(NAMES)}
            if not server.post("decisions", choices=[choice | {"version": ""}])["conflicts"]:
                saved[image] = choice["label"]
        return saved

    servers = [start_server(review_run, server_type=Server), start_server(review_run)]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(decide_images, servers)
    assert read_decisions(review_run) == first | second == second | first
    assert (first | second).keys() == set(images)


def test_a_failed_retraining_names_its_cause(review_run, start_server, deferred_retraining):
    record = json.loads((review_run / "run.json").read_text())
    record["data"]["path"] += "-gone"
    (review_run / "run.json").write_text(json.dumps(record))
    server = start_server(review_run)
    server.post("retrain")
    deferred_retraining.run_command(ok=False)
    deferred_retraining.end_process()
    wait_until(lambda: server.get("retraining")["state"] == "failed")
    assert "photos-gone" in server.get("retraining")["message"]
    for name, problem in (("plain", "already called"), (" ", "cannot be"), ("drop", "cannot be")):
        with pytest.raises(urllib.error.HTTPError) as error:
            server.post("rename", label="plain", other=name)
        assert problem in error.value.read().decode()


def test_a_decision_in_another_run_is_a_conflict(review_run, tmp_path):
    session, other = map(
        open_session, [review_run, shutil.copytree(review_run, tmp_path / "other")]
    )
    other.save_choices([Choice("train/loose.png", "drop")])
    (conflict,) = session.save_choices([Choice("train/loose.png", "label", "plain", "")]).conflicts
    assert conflict.saved.action == "drop" and not session.save_choices([conflict.choice]).conflicts
    assert read_decisions(review_run) == {"train/loose.png": "plain"}


def test_dropping_a_copy_leaves_the_shared_label(review_run):
    session, twin, other = (
        open_session(review_run),
        "train/plain/twin.png",
        f"train/{NAMES[0]}/0-1.png",
    )
    session.save_choices([Choice(twin, "label", "=1+1")])
    step = session.save_choices([Choice(twin, "drop")]).step
    verdicts = {name: d.verdict for name, d in open_session(review_run).store.by_name.items()}
    assert verdicts == {twin: ("drop", ""), other: ("label", "=1+1")}
    session.store.revert_step(step)
    assert open_session(review_run).store.by_name[twin].label == "=1+1"
    with pytest.raises(coteach.CoteachError, match="identical"):
        session.save_choices([Choice(twin, "label", "plain"), Choice(other, "label", "=1+1")])


def test_renames_reach_later_runs_and_cleaned_data_until_withdrawn(class_run, tiny, tmp_path):
    def rename_class(session, name, new_name):
        session.refresh()
        session.save_choices([build_rename_choice(session, name, new_name)])

    def audit_again(name, **options):
        return coteach.audit(old.record.data.path, tmp_path / name, **tiny, **options)

    old, session = coteach.load(class_run), open_session(class_run)
    session.save_choices([Choice("T-Shirt/0.png", "label", WREN)])
    for names in ((WREN, FINCH), (FINCH, "bird"), ("T-Shirt", "t-shirt")):
        rename_class(session, *names)
    session.save_choices([Choice("T-Shirt/1.png", "label", "bird")])
    assert old.relabel(tmp_path / "cleaned")["renamed"] == 118
    assert len(list((tmp_path / "cleaned/bird").iterdir())) == 82

    second = audit_again("second")
    open_session(second.directory).save_choices([Choice(f"{WREN}/3.png", "label", "t-shirt")])
    colleague = audit_again(
        "third", history=False, corrections=second.directory / "corrections.csv"
    )
    labels = {row.image: row.label for row in colleague.labels}
    assert [labels[f"T-Shirt/{n}.png"] for n in range(3)] == ["bird", "bird", "t-shirt"]
    assert labels[f"{WREN}/3.png"] == "t-shirt" and colleague.record.audit.reviewed == 3

    rows = read_rows(path := class_run / "corrections.csv")
    write_table(path, [row.values() for row in rows if not row["renamed_class"]], list(rows[0]))
    restored = audit_again("fourth")
    assert restored.classes == old.classes and restored.record.audit.reviewed == 3


@pytest.fixture(scope="module")
def clustered_audit(tmp_path_factory):
    """Rows 0 to 29 and 30 to 59 are two mislabelled clusters that no audit can detect."""
    features, labels, _ = make_blobs(600, wrong=0.1, width=32)
    centres = np.random.default_rng(1).normal(0, 2, (2, 32)).repeat(30, 0)
    features[:60], labels[:60] = features[:60] / 4 + centres, 0
    return coteach.audit(labels, tmp_path_factory.mktemp("clustered") / "run", features=features)


def test_a_correction_raises_the_rank_of_its_nearest_neighbours(clustered_audit, tmp_path):
    session = open_session(shutil.copytree(clustered_audit.directory, tmp_path / "run"))
    session.findings["outlier"][:] = False  # The clusters are outliers, which get no suggestion.
    clusters = np.array([int(row.image.split("#")[1]) // 30 for row in clustered_audit.labels])
    query = {"queue": "all", "limit": 20, "skipped": list(range(len(clustered_audit.suspects)))}
    before = list_rows(session, **query)
    for cluster, true_class in ((0, 1), (1, 2)):
        step = session.save_decisions([(np.flatnonzero(clusters == cluster)[-1], true_class)]).step
        rows = list_rows(session, **query)
        assert (clusters[rows] == cluster).sum() >= 18
        suggestions = {
            session.ranking.get_suggestion(r, False) for r in rows if clusters[r] == cluster
        }
        assert suggestions == {true_class}
        session.store.revert_step(step)
        assert list_rows(session, **query) == before


def test_an_outlier_gets_no_suggestion_even_after_its_neighbours_correction(tmp_path):
    features, labels, _ = make_blobs(200, wrong=0.1, width=8)
    random = np.random.default_rng(0)
    features = features @ random.normal(size=(8, 64)) + random.normal(size=(200, 64))
    features[:8] = random.normal(0, 6, 64) + random.normal(size=(8, 64))
    run = coteach.audit(labels, tmp_path / "run", features=features)
    rows = [index for index, row in enumerate(run.labels) if int(row.image.split("#")[1]) < 8]
    assert all(run.labels[row].outlier and not run.labels[row].suggested for row in rows)
    session = open_session(run.directory)
    session.save_decisions([(rows[0], (session.findings["label"][rows[0]] + 1) % 3)])
    items = build_screen(session, Query(queue="outliers", limit=20))["items"]
    assert len(items) >= 7 and {item["suggested"] for item in items} == {None}


def test_the_estimate_starts_as_the_audits_and_follows_its_update(clustered_audit, tmp_path):
    session = open_session(shutil.copytree(clustered_audit.directory, tmp_path / "run"))
    audit, findings = clustered_audit.record.audit, session.findings
    estimate = estimate_noise(session.collect_estimate_inputs(Query()))
    assert [estimate["noise_rate"], *estimate["noise_interval"]] == pytest.approx(
        [audit.noise_rate, *audit.noise_interval]
    )
    rows = range(100, 130)  # Mistakes that the audit did not suspect.
    verdicts = [(row, (findings["label"][row] + row % 2) % 3) for row in rows]
    session.save_decisions(verdicts)
    session.refresh()
    auditor = clustered_audit.load_auditor()
    auditor.update({findings["position"][row]: findings.classes[c] for row, c in verdicts})
    estimate = estimate_noise(session.collect_estimate_inputs(Query()))
    assert estimate["noise_rate"] == pytest.approx(auditor.noise_rate_ - 15 / 600, abs=0.005)
    assert estimate["noise_rate"] > audit.noise_rate


def test_examples_are_typical_and_not_merely_reviewed(review_run, tiny, tmp_path):
    old = open_session(review_run)
    old.save_decisions([(row, old.findings["suggested"][row]) for row in range(25)])
    new = open_session(coteach.audit(old.record.data.path, tmp_path / "new", **tiny).directory)
    examples = [row for label in range(3) for row in new.ranking.find_examples(label, [])]
    assert len(examples) == 12 and new.findings["reviewed"][examples].sum() < 6


def test_a_run_without_embeddings_is_reviewed(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/format-1/frozen"
    session = open_session(shutil.copytree(fixture, tmp_path / "run"))
    (first,) = list_rows(session, queue="all")
    session.save_decisions([(first, 0)])
    assert first not in list_rows(session, queue="all") and list_rows(session, queue="typical")
    assert estimate_noise(session.collect_estimate_inputs(Query()))["noise_rate"] is not None
