"""The review page saves only what a person saw and meant: in a real browser, on a real server."""

import functools
import shutil
import signal
import subprocess

from playwright.sync_api import expect
from support import wait_until, write_class_directories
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
from support.review import NAMES, Server, read_decisions

import coteach


def get_name(page):
    return page.locator("#name").inner_text()


def test_keys_decide_and_a_killed_server_loses_nothing(review_run, start_server, open_page):
    server = start_server(review_run, server_type=Server)
    rows = {row.image: row for row in coteach.load(review_run).labels}
    suspect_count = sum(row.suspect for row in rows.values())
    page, expected = open_page(server), {}
    assert get_name(page) == coteach.load(review_run).suspects[0].image
    for key, field in (("a", "suggested"), ("k", "label"), ("d", None)):
        row = rows[get_name(page)]
        expect(page.locator("#evidence h2").first).to_contain_text(row.label)
        expected[row.image] = getattr(row, field) if field else ""
        press_keys(page, key)
    expected[fourth := get_name(page)] = "=1+1"
    press_keys(page, "c")
    pick_option(page, "=")
    assert read_decisions(review_run) == expected
    press_keys(page, "u")
    assert get_name(page) == fourth and fourth not in read_decisions(review_run)
    page.reload()
    press_keys(page, "r")
    fifth = get_name(page)
    server.process.kill()
    server.process.wait()
    press_keys(page, "a")
    expect(page.locator("#error")).to_contain_text("Not saved")
    assert get_name(page) == fifth and read_decisions(review_run) == expected

    page = open_page(server := start_server(review_run, server_type=Server))
    expect(page.locator("#counts")).to_contain_text(f"4 of {suspect_count} images decided")
    server.process.send_signal(signal.SIGINT)
    assert (
        "Next: coteach train" in server.process.communicate()[0] and server.process.returncode == 0
    )


def test_a_second_press_or_click_saves_no_unseen_screen(review_run, server, open_page):
    page = open_page(server, "queue=all&mode=grid")
    page.clock.pause_at(3600)

    def wait_for_next_screen(decided_count):
        page.wait_for_selector("main[aria-busy=false][data-exposure]")
        assert len(read_decisions(review_run)) == decided_count

    def assert_ignored(decided_count):
        expect(page.locator("#message")).to_contain_text("too soon")
        assert len(read_decisions(review_run)) == decided_count

    page.keyboard.press("g")
    page.keyboard.press("g")
    wait_for_next_screen(0)
    page.clock.run_for(600)
    page.keyboard.press("Enter")
    wait_for_next_screen(24)
    page.clock.run_for(500)
    page.keyboard.press("Enter")
    assert_ignored(24)
    page.clock.run_for(100)
    page.dblclick("#save")
    wait_for_next_screen(48)

    page.keyboard.press("g")
    wait_for_next_screen(48)
    page.clock.run_for(600)
    page.hover("#keep")
    for click_count in (1, 2):  # a slow double-click
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        wait_for_next_screen(49)
        page.clock.run_for(400)
    assert_ignored(49)
    page.keyboard.down("k")
    wait_for_next_screen(50)
    page.clock.run_for(600)
    page.keyboard.down("k")  # held
    wait_until_idle(page)
    assert len(read_decisions(review_run)) == 50


def are_tiles_in_view(page, width):
    boxes = page.locator(".tile img, .tile .line").evaluate_all(
        "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
    )
    top, bottom = (page.locator(part).bounding_box()["y"] for part in ("main", "footer"))
    return (
        len(boxes) == 3 * len(list_tiles(page)) > 0
        and all(top <= b["top"] < b["bottom"] - 14 <= bottom - 14 for b in boxes)
        and all(0 <= b["left"] < b["right"] <= width for b in boxes)
    )


def test_only_loaded_tiles_wholly_in_view_are_saved(review_run, server, open_page):
    page = open_page(server, "queue=all&mode=grid")
    expect(page.locator(".tile")).to_have_count(24)
    expected = set()
    for width, height in VIEWPORTS:
        page.set_viewport_size({"width": width, "height": height})
        # Observers run in their order of creation, so the page's has run before this one.
        page.evaluate("new Promise(r => new ResizeObserver(() => r()).observe(document.body))")
        wait_until_seen(page, "seen")
        wait_until(functools.partial(are_tiles_in_view, page, width))  # A resize redraws them.
        expected |= set(list_tiles(page))
        save_grid(page)
        wait_until_idle(page)
        assert read_decisions(review_run).keys() == expected

    page.route(
        "**/small/*",
        lambda route: route.fallback() if int(route.request.url[-1]) % 2 else route.abort(),
    )
    page.reload()
    wait_until_seen(page, "seen")
    loaded = page.locator(".tile img").evaluate_all(
        "a => a.filter(i => i.naturalWidth).map(i => i.alt)"
    )
    assert 0 < len(loaded) < len(list_tiles(page))
    save_grid(page)
    wait_until_idle(page)
    assert read_decisions(review_run).keys() == expected | set(loaded)


def test_moved_data_is_reported_and_can_be_found_again(
    tmp_path, tiny, start_server, open_page, deferred_retraining
):
    write_class_directories(tmp_path / "photos", 12)
    run = coteach.audit(tmp_path / "photos", tmp_path / "run", **tiny).directory
    (tmp_path / "disk").mkdir()
    shutil.move(tmp_path / "photos", tmp_path / "disk/images")
    write_class_directories(tmp_path / "others", 12, first_seed=99)
    page = open_page(start_server(run), "queue=all")
    expect(page.locator("#missing")).to_contain_text(f"{tmp_path}/photos/{get_name(page)}")
    press_keys(page, "k", "g")
    save_grid(page)
    expect(page.locator("#message")).to_contain_text("Nothing was saved")
    assert not read_decisions(run)
    for directory, problem in (("nowhere", "not a directory"), ("others", "not the image")):
        page.fill("#new-directory", str(tmp_path / directory))
        page.keyboard.press("Enter")
        expect(page.locator("#error")).to_contain_text(problem)
    page.fill("#new-directory", str(tmp_path / "disk/images"))
    page.keyboard.press("Enter")
    expect(page.locator("#missing")).to_be_hidden()

    page = open_page(start_server(run), "queue=all")
    press_keys(page, "k")
    assert len(read_decisions(run)) == 1
    page.click("#retrain")
    deferred_retraining.run_command()
    deferred_retraining.end_process()
    expect(page.locator("#title")).to_have_text("Review: run-2")
    assert coteach.load(tmp_path / "run-2").record.data.decisions == 1


def test_a_conflict_between_tabs_is_shown_and_loses_nothing(review_run, server, open_page):
    grid, single = open_page(server, "mode=grid"), open_page(server)
    tiles, dropped = list_tiles(grid), []
    for _ in range(2):
        dropped.append(get_name(single))
        press_keys(single, "d")
    save_grid(grid)
    expect(grid.locator(".conflict")).to_have_count(2)
    expect(grid.locator(".conflict").first).to_contain_text("Saved elsewhere: dropped")
    assert_accessible(grid)
    saved = read_decisions(review_run)
    assert saved.keys() == set(tiles) and [saved[name] for name in dropped] == ["", ""]
    grid.locator(".conflict", has_text=dropped[1]).get_by_label("Yours").check()
    grid.click("#question-confirm")
    expect(grid.locator("#message")).to_have_text("Saved: 1 image")
    overruled = read_decisions(review_run)
    assert overruled[dropped[0]] == "" and overruled[dropped[1]] in NAMES

    wait_until_idle(single)
    single.keyboard.press("u")  # Its own decision has been replaced since.
    expect(single.locator(".conflict")).to_contain_text("Yours: undecided")
    single.click("#question-cancel")
    assert read_decisions(review_run) == overruled
    press_keys(grid, "u", "u")
    assert read_decisions(review_run) == dict.fromkeys(dropped, "")


def test_keys_go_to_what_has_the_focus_on_any_layout(review_run, server, open_page):
    page = open_page(server)

    def send_key(**event):
        page.evaluate(
            "e => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', e))",
            event | {"bubbles": True, "cancelable": True},
        )
        wait_until_idle(page)

    page.focus("#queue")
    press_keys(page, "d", "k", "End")
    expect(page.locator("#counts")).to_contain_text("browsed")
    press_keys(page, "Home", "Tab")
    expect(page.locator("#class-filter")).to_be_focused()
    page.click("#class-filter")
    page.keyboard.type("dk")
    page.keyboard.press("Escape")
    press_keys(page, "c")
    page.fill("#picker-search", "plain")
    send_key(key="Enter", isComposing=True)
    send_key(key="Enter", keyCode=229)
    expect(page.locator("#picker")).to_be_visible()
    page.keyboard.press("Escape")
    assert not read_decisions(review_run)

    for key, code in (("в", "KeyD"), ("d", "KeyH")):  # Russian, and Dvorak
        wait_until_seen(page)
        send_key(key=key, code=code)
    wait_until_seen(page)
    send_key(key="e", code="KeyD")
    assert list(read_decisions(review_run).values()) == ["", ""]

    press_keys(page, "g")
    page.locator(".mark").first.focus()
    press_keys(page, "Tab", "Tab", "d")
    expect(page.locator(".tile.drop")).to_have_count(1)
    expect(page.locator(".tile").nth(2)).to_contain_class("drop")


def test_marks_persist_and_undo_reverts_the_last_one(review_run, server, open_page):
    page = open_page(server, "queue=all&mode=grid")
    save_grid(page)
    wait_until_idle(page)
    first_screen, tiles = read_decisions(review_run), list_tiles(page)
    press_keys(page, "d", "ArrowRight", "d", "g", "g")
    page.reload()
    expect(page.locator(".tile.drop")).to_have_count(2)
    press_keys(page, "u")
    expect(page.locator(".tile.drop .mark")).to_have_attribute("title", tiles[0])
    assert read_decisions(review_run) == first_screen
    press_keys(page, "r")
    save_grid(page)
    wait_until_idle(page)
    dropped = {name for name, label in read_decisions(review_run).items() if not label}
    assert dropped == {tiles[0], tiles[2]}
    press_keys(page, "u")
    expect(page.locator(".tile.drop")).to_have_count(2)
    assert read_decisions(review_run) == first_screen


def test_the_button_layout_is_the_same_in_every_queue(review_run, server, open_page):
    def measure_buttons(width, height):
        page.set_viewport_size({"width": width, "height": height})
        return page.locator("#actions button").evaluate_all(
            "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
        )

    page, layouts = open_page(server), []
    for queue, has_suggestion in (("suspects", True), ("typical", False), ("leaks", False)):
        page.select_option("#queue", queue)
        wait_until_idle(page)
        assert page.is_enabled("#accept") == has_suggestion
        layouts.append([measure_buttons(*viewport) for viewport in VIEWPORTS])
    assert layouts[0] == layouts[1] == layouts[2] and len(layouts[0][0]) == 9


def test_a_spot_check_shows_the_label_in_force_and_can_be_resumed(
    review_run, start_server, open_page
):
    def get_true_label(name):
        return NAMES[0 if name.endswith("twin.png") else int(name.split("/")[-1][0])]

    sample = start_server(
        review_run, "--no-browser", "--spot-check=8", server_type=Server, stderr=subprocess.PIPE
    )
    first = sample.post("screen", skipped=[0, 1], label="plain")["items"][0]
    assert not {"suggested", "p_wrong", "outlier", "is_expected_wrong"} & first.keys()
    correction = next(n for n in NAMES if n not in (first["label"], get_true_label(first["image"])))
    ordinary = start_server(review_run)
    ordinary.post(
        "decisions", choices=[{"image": first["image"], "action": "label", "label": correction}]
    )
    page = open_page(sample)
    expect(page.locator("#evidence h2")).to_contain_text(correction)
    expect(page.locator("#evidence")).to_contain_text("Corrected earlier")
    expect(page.locator("#skip")).to_be_disabled()
    press_keys(page, "k")
    assert read_decisions(review_run) == {first["image"]: correction}

    sample.process.send_signal(signal.SIGINT)
    notice = f"stopped after 1 of 8 images. To carry on: coteach review {review_run} --spot-check 8"
    assert notice in sample.process.communicate()[1]
    assert notice in (review_run / "report.html").read_text()
    expect(open_page(ordinary).locator("#notice")).to_contain_text(notice)

    page, wrong_count = open_page(start_server(review_run, spot_check_size=8)), 0
    for _ in range(7):
        name = get_name(page)
        wrong_count += get_true_label(name) != name.split("/")[-2]
        press_keys(page, "c")
        pick_option(page, get_true_label(name))
    expect(page.locator("#done")).to_contain_text("True accuracy: 87.5% (95% interval 52.9% to")
    report = (review_run / "report.html").read_text()
    assert "8 random images" in report and "was stopped" not in report
    assert coteach.load(review_run).spot_check().noise_rate.estimate == wrong_count / 8 > 0
    assert ordinary.get("overview")["spot_check_notice"] is None
