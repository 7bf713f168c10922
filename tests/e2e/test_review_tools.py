"""The review page's history, zoom, sets, classes and retraining, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect
from support import wait_until
from support.browser import (
    VIEWPORTS,
    assert_accessible,
    list_tiles,
    pick_option,
    press_keys,
    save_grid,
    wait_until_idle,
    wait_until_seen,
)
from support.review import CAFE, FINCH, HEBREW, NAMES, WREN, read_decisions

import coteach
from coteach.report.summary import format_noise_interval


def click_button(page, row_text, name):
    page.locator("li:visible", has_text=row_text).first.get_by_role("button", name=name).click()


def test_the_history_is_searchable_and_changeable_after_a_reload(review_run, server, open_page):
    page = open_page(server)
    page.click("#pair-filter")
    pick_option(page, "plain 1+1")
    skipped = page.inner_text("#name")
    press_keys(page, "s", "a", "d", "g")
    page.reload()
    expect(page.locator("#counts")).to_contain_text("2 of 8 images decided · 1 skipped")
    assert len(list_tiles(page)) == 5 and skipped not in list_tiles(page)
    save_grid(page)
    page.get_by_role("button", name="Go back to the 1 skipped image").click()
    expect(page.locator(".mark")).to_have_attribute("title", skipped)
    expected = read_decisions(review_run)
    first, dropped, third = list(expected)[:3]

    page = open_page(server, "view=history")
    expect(page.locator("#history-entries li")).to_have_count(7)
    page.fill("#history-search", "DROPPED")
    expect(page.locator("#history-count")).to_have_text("1 decision")
    page.reload()
    expect(page.locator("#history-entries li")).to_have_count(1)
    click_button(page, dropped, "Change…")
    pick_option(page, "plain")
    page.fill("#history-search", "")
    for name, button in ((first, "Drop"), (third, "Withdraw")):
        expect(page.locator("#history-count")).to_have_text("7 decisions")
        wait_until_idle(page)
        click_button(page, name, button)
    expect(page.locator("#history-count")).to_have_text("6 decisions")
    del expected[third]
    assert read_decisions(review_run) == expected | {dropped: "plain", first: ""}
    page.click("[data-view=classes]")
    expect(page.locator("#classes")).to_be_visible()
    page.go_back()
    expect(page.locator("#history")).to_be_visible()


def test_any_image_zooms_and_pans_to_full_resolution(review_run, server, open_page):
    large = "train/plain/2-large.jpg"
    server.post("decisions", choices=[{"image": large, "action": "label", "label": "plain"}])
    page = open_page(server, "view=history")
    page.set_viewport_size({"width": 683, "height": 340})
    image = page.locator("#zoom img")
    page.click("#history-entries .zoomable")
    expect(page.locator("#zoom-scale")).to_contain_text("% of 2400 × 1500")
    expect(image).to_be_in_viewport(ratio=0.99)
    fitted = image.bounding_box()
    page.mouse.move(340, 200)
    page.mouse.wheel(0, -100)
    wait_until(lambda: image.bounding_box()["width"] > fitted["width"])
    page.keyboard.press("1")
    before = image.bounding_box()
    page.mouse.down()
    page.mouse.move(240, 150)
    page.mouse.up()
    after = image.bounding_box()
    assert after["width"] == 2400 and (before["x"] - after["x"], before["y"] - after["y"]) == (
        100,
        50,
    )
    page.keyboard.press("Escape")

    page.click("[data-view=queue]")
    for location in (
        "#subject .zoomable",
        ".examples .zoomable",
        "#mode",
        ".tile:nth-child(2) .magnify",
    ):
        page.locator(location).first.click()
        if location != "#mode":
            expect(page.locator("#zoom-scale")).to_contain_text("% of 32 × 32")
            page.keyboard.press("Escape")
    press_keys(page, "ArrowLeft", "ArrowLeft", "z")
    expect(page.locator("#zoom-name")).to_have_text(list_tiles(page)[0])
    assert read_decisions(review_run) == {large: "plain"}


def test_duplicates_and_leaks_are_side_by_side_with_one_decision(review_run, server, open_page):
    page = open_page(server, "queue=leaks&mode=grid")
    members = page.locator("#members figcaption")
    expect(members).to_have_text(["trainplaintrain/plain/2-1.png", "testplaintest/plain/leak.png"])
    press_keys(page, "d")
    assert read_decisions(review_run) == {"train/plain/2-1.png": ""}
    expect(page.locator("#done")).to_be_visible()

    page.select_option("#queue", "conflicts")
    expect(members.filter(has_text="twin.png")).to_contain_text("trainplain")
    expect(members.filter(has_text="0-1.png")).to_contain_text(NAMES[0])
    expect(page.locator("#keep")).to_be_disabled()  # Identical files cannot differ.
    wait_until_seen(page)
    page.locator(".member", has_text="twin.png").get_by_text("Use this label").click()
    expect(page.locator("#counts")).to_contain_text("1 of 1 set decided")
    assert list(read_decisions(review_run).values()) == ["", "plain"]
    press_keys(page, "u", "a")
    assert list(read_decisions(review_run).values()) == ["", NAMES[0]]


def test_classes_are_browsed_merged_renamed_and_relabelled(
    class_run, start_server, open_page, tmp_path
):
    page = open_page(start_server(class_run), "view=classes")
    page.fill("#class-search", HEBREW)
    click_button(page, "54 images", "Browse")
    expect(page.locator(".tile")).to_have_count(24)
    assert not any("block" in name for name in list_tiles(page))
    page.select_option("#queue", "atypical")
    wait_until_idle(page)
    assert ["block" in name for name in list_tiles(page)] == [True] * 14 + [False] * 10
    save_grid(page)
    expect(page.locator("#counts")).to_contain_text("24 of 54 images browsed")
    assert not read_decisions(class_run)

    page.click("[data-view=classes]")
    page.fill("#class-search", "")
    click_button(page, "look like", "Relabel all 14")
    expect(page.locator("#faults li")).to_have_count(1)
    assert list(read_decisions(class_run).values()) == [CAFE] * 14
    wait_until_idle(page)
    click_button(page, "cannot tell", "Merge them…")
    page.click("#question-confirm")
    expect(page.locator("#faults li")).to_have_count(0)
    click_button(page, "80 images", "Rename…")
    page.fill("#question input", "bird")
    page.keyboard.press("Enter")
    expect(page.locator("#class-entries li", has_text="bird")).to_contain_text("80 images")

    page.click("#retrain")  # The only retraining whose command runs in a real subprocess.
    expect(page.locator("#title")).to_have_text("Review: audit-2")
    expect(page.locator("#changes tr", has_text="Classes")).to_have_text("Classes54")
    new = coteach.load(tmp_path / "audit-2")
    assert set(new.classes) == {"bird", CAFE, HEBREW, "T-Shirt"}
    assert new.record.audit.reviewed == 14  # A merge reviews no image.


def test_names_stay_readable_and_findable(class_run, start_server, open_page):
    record = json.loads((class_run / "run.json").read_text())
    record["classes"] += [f"species {number}" for number in range(995)]
    (class_run / "run.json").write_text(json.dumps(record))
    page = open_page(start_server(class_run))
    press_keys(page, "c")
    options = page.locator("#matches [role=option]")
    expect(options).to_have_count(1000)
    for query, name in (
        *(("tshirt", "T-Shirt"), ("café", CAFE), ("cafe", CAFE), (HEBREW[:2], HEBREW)),
        *(("aves wren", WREN), ("species 99", "species 99"), ("994", "species 994")),
    ):
        page.fill("#picker-search", query)
        expect(options.first).to_have_text(name)
    page.keyboard.press("Escape")

    page.click("#pair-filter")
    expect(page.locator("#picker")).to_be_visible()
    left, right = (name.bounding_box()["x"] for name in options.nth(1).locator("bdi").all())
    assert options.nth(1).text_content().startswith(f"{HEBREW} → ") and left < right
    page.keyboard.press("Escape")
    page.select_option("#queue", "typical")
    page.set_viewport_size({"width": 683, "height": 680})
    press_keys(page, "g")
    for name in (FINCH, WREN):
        page.click("#class-filter")
        pick_option(page, name)
        caption = page.locator(".was bdi").first
        expect(caption).to_have_text(re.compile(f"…{name.split()[-1]}$"))
        assert caption.evaluate("node => node.scrollWidth <= node.clientWidth")


def test_counts_follow_decisions_and_retraining_opens_the_new_run(
    review_run, server, open_page, deferred_retraining
):
    audit, page = coteach.load(review_run).record.audit, open_page(server, "mode=grid")
    estimate, advice = page.locator("#estimate"), page.locator("#advice")
    expect(estimate).to_contain_text(f"{audit.noise_rate:.1%}{format_noise_interval(audit)}")
    expect(page.locator("#counts")).to_have_text(f"0 of {audit.total_suspect_count} images decided")
    expect(advice).to_be_hidden()
    page.click("#class-filter")
    pick_option(page, "=")
    expect(estimate).to_contain_text("about 8 wrong left")
    save_grid(page)
    expect(estimate).to_contain_text("about 0 wrong left")
    expect(advice).to_contain_text("no longer worth it")
    stale = open_page(server)
    expect(stale.locator("#counts")).to_contain_text(f"8 of {audit.total_suspect_count} images")

    page.click("#retrain")
    expect(page.locator("#retraining-progress")).to_be_visible()
    assert_accessible(page)
    page.click("#retraining-cancel")
    expect(page.locator("#retrain")).to_have_text("Retrain")
    assert deferred_retraining.process.wait() != 0
    page.click("#retrain")
    expect(page.locator("#retraining-progress")).to_be_visible()
    page.reload()
    expect(page.locator("#retrain")).to_have_text("Retraining…")
    deferred_retraining.run_command()
    press_keys(stale, "a")  # This is too late for the new run's training, but is not lost.
    deferred_retraining.end_process()
    expect(page.locator("#title")).to_have_text("Review: run-2")
    new = coteach.load(review_run.with_name("run-2"))
    expect(page.locator("#changes")).to_contain_text(
        f"Suspects in training{audit.suspects}{new.record.audit.suspects}"
    )
    assert_accessible(page)
    assert new.record.model and new.record.given_settings["epochs"] == 2
    assert read_decisions(new.directory) == read_decisions(review_run)
    assert new.record.audit.reviewed == len(read_decisions(review_run)) - 1 >= 8
    page.keyboard.press("Escape")
    assert set(list_tiles(page)) >= {row.image for row in new.suspects[:5]} - {
        *read_decisions(review_run)
    }
    press_keys(stale, "a")
    expect(stale.locator("#error")).to_contain_text("new run")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_and_passes_axe(review_run, server, open_page, scheme):
    def check_page(viewports):
        wait_until_idle(page)
        assert_accessible(page)
        for width, height in viewports:
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate(
                """() => [...document.querySelectorAll(
                    ":is(header, footer) :is(button, select), #subject img, dialog[open]")]
                  .filter(node => node.checkVisibility())
                  .filter(node => {
                    const {left, top, right, bottom, width} = node.getBoundingClientRect();
                    return left < 0 || top < 0 || right > innerWidth || bottom > innerHeight
                        || width < 24;
                  }).map(node => node.outerHTML)"""
            ) == []  # fmt: skip
            assert page.evaluate("document.querySelector('main').scrollWidth") <= width

    page = open_page(server)
    page.emulate_media(color_scheme=scheme)
    viewports = [(390, 664), *VIEWPORTS[::-1]] if scheme == "light" else []
    if "twin" in page.locator("#name").inner_text():  # Its conflict must stay open.
        press_keys(page, "s")
    press_keys(page, "a")
    check_page(viewports)
    for key in ("c", "z"):
        press_keys(page, key)
        check_page(viewports)
        page.keyboard.press("Escape")
    for location in ("mode=grid", "queue=conflicts", "view=history", "view=classes"):
        page.evaluate("hash => { location.hash = hash }", location)
        section = {"conflicts": "set"}.get(name := location.split("=")[1], name)
        expect(page.locator(f"#{section}")).to_contain_text(re.compile("."))
        expect(page.locator(f"#{section}")).to_be_visible()
        check_page(viewports)
    expect(page.locator("#classes")).to_contain_text(NAMES[0])
    click_button(page, "plain", "Rename…")
    check_page(viewports)
