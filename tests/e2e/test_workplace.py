"""The review page's overview, its search and its map, in a real browser."""

import pytest
from playwright.sync_api import expect
from support import wait_until
from support.browser import (
    assert_accessible,
    list_tiles,
    press_keys,
    save_grid,
    wait_until_idle,
    wait_until_seen,
)
from support.review import FINCH, NAMES, WREN, read_decisions

import coteach


def check_screen(page):
    wait_until_idle(page)
    page.set_viewport_size({"width": 820, "height": 680})
    assert_accessible(page)
    assert page.evaluate("document.querySelector('main').scrollWidth") <= 820
    page.set_viewport_size({"width": 1366, "height": 680})


def test_the_overview_leads_through_all_the_work_to_retraining(review_run, server, open_page):
    suspect_count = coteach.load(review_run).record.audit.total_suspect_count
    page = open_page(server, "")
    expect(page.locator("#work-suspects")).to_contain_text(f"{suspect_count} open · 0 done")
    expect(page.locator("#work-votes")).to_contain_text("None")
    check_screen(page)
    page.click("#work-leaks button")
    wait_until_seen(page)
    expect(page.locator("#keep")).to_be_disabled()
    page.click("#accept")  # The green button mends the leak.
    expect(page.locator("#saved img")).to_have_count(1)
    assert read_decisions(review_run) == {"train/plain/2-1.png": ""}
    page.click("#saved button")
    expect(page.locator("#counts")).to_have_text("0 of 1 set decided")
    server.post(
        "decisions", choices=[{"image": "train/plain/2-1.png", "action": "label", "label": "plain"}]
    )
    page.reload()
    press_keys(page, "s")  # A leak with both copies kept is still open.

    page.click("[data-view=overview]")
    expect(page.locator("#work-leaks")).to_contain_text("1 open")
    page.click("#work-pairs button")
    save_grid(page)
    expect(page.locator("#done h2")).to_have_text("This pair is done")
    expect(page.locator("#done .primary")).to_contain_text("Next pair")
    check_screen(page)
    for _ in range(30):
        wait_until_idle(page)
        if page.locator("#done code:visible").count():
            break
        if page.locator("#done").is_visible():
            page.click("#done .primary")
        elif page.locator("#classes").is_visible():
            page.locator("#faults .primary").first.click()
            wait_until_idle(page)
            page.click("[data-view=overview]")
        elif page.locator("#overview").is_visible():
            page.click("#next-step .primary")
        elif page.locator("#grid").is_visible():
            save_grid(page)
        else:
            press_keys(page, "a")
    expect(page.locator("#done")).to_contain_text("Retrain on the decisions")
    expect(page.locator("#done code")).to_contain_text("coteach relabel")
    report = review_run / "report.html"
    wait_until(lambda: "no suspects left" in report.read_text())
    page.goto("about:blank")
    page.set_content(report.read_text())
    expect(page.locator(".review-step")).to_contain_text("suspects")
    expect(page.locator(".review-step")).to_be_hidden()


def test_similar_images_and_a_lasso_give_grids_to_decide(review_run, server, open_page):
    page = open_page(server)
    name = page.inner_text("#name")
    press_keys(page, "z")
    expect(page.locator("#zoom-name")).to_have_text(name)
    expect(page.locator("#zoom-label")).not_to_be_empty()
    check_screen(page)
    page.keyboard.press("z")
    press_keys(page, "f")
    expected = [match.image for match in coteach.load(review_run).find_similar(name, 5)]
    assert list_tiles(page)[0] == name and set(list_tiles(page)[1:8]) >= set(expected[1:])
    press_keys(page, "e")
    page.click("#picker-new")
    page.fill("#question input", "drop")
    page.keyboard.press("Enter")
    expect(page.locator("#question [role=alert]")).to_contain_text("cannot be the name")
    expect(page.locator("#question input")).to_have_value("drop")
    page.fill("#question input", "wrapper")
    page.keyboard.press("Enter")
    tiles = list_tiles(page)
    expect(page.locator(".tile.change")).to_have_count(len(tiles))
    assert not read_decisions(review_run)
    save_grid(page)
    wait_until_idle(page)
    assert read_decisions(review_run).items() >= dict.fromkeys(tiles, "wrapper").items()

    page.click("[data-view=find]")
    expect(page.locator("#legend")).to_contain_text("wrapper")
    expect(page.locator("#search-note")).to_contain_text("needs SigLIP 2")
    check_screen(page)
    points, box = server.post("map"), page.locator("#map").bounding_box()
    corners = [(0.01, 0.01), (0.5, 0.01), (0.5, 0.99), (0.01, 0.99)]
    for index, (x, y) in enumerate(corners):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if not index:
            page.mouse.down()
    page.mouse.up()
    count = sum(x < points["extent"] / 2 for x in points["xs"])
    expect(page.locator("#counts")).to_have_text(f"0 of {count} images browsed")
    page.reload()
    press_keys(page, "z")
    name = page.inner_text("#zoom-name")
    expect(page.locator("#zoom-scale")).to_contain_text("% of")
    page.keyboard.press("d")
    wait_until(lambda: read_decisions(review_run).get(name) == "")


def test_two_classes_are_compared_before_they_are_merged(class_run, start_server, open_page):
    page = open_page(start_server(class_run), "view=classes")
    page.locator("#faults li", has_text="cannot tell").get_by_text("Look at them").click()
    assert set(page.locator(".sides h3").all_inner_texts()) == {FINCH, WREN}
    expect(page.locator(".sides img")).to_have_count(24)
    check_screen(page)
    page.locator(".sides > div", has_text=WREN).locator("input").check()
    page.click("#question-confirm")
    expect(page.locator("#class-entries li", has_text=WREN)).to_contain_text("80 images")


def test_a_near_duplicates_label_is_in_view(server, open_page):
    page = open_page(server)
    while not page.locator("#twins").count():
        press_keys(page, "s")
    expect(page.locator("#twins figcaption").first).to_be_in_viewport(ratio=1)
    press_keys(page, "c")
    page.click("#picker-cancel")
    expect(page.locator("#picker")).to_be_hidden()


@pytest.mark.parametrize("change", ["drop", "label"])
def test_the_report_follows_a_spot_checks_answers(review_run, start_server, open_page, change):
    page = open_page(server := start_server(review_run, 2), "")
    expect(page.locator("#accept")).to_contain_text("Yes")
    expect(page.locator("#keep")).to_be_hidden()
    name, report = page.inner_text("#name"), review_run / "report.html"
    press_keys(page, "a", "a")
    assert "<b>0.0%</b> wrong labels" in report.read_text() and "Quote these" in report.read_text()
    label = next(other for other in NAMES if other != read_decisions(review_run)[name])
    server.post("decisions", choices=[{"image": name, "action": change, "label": label}])
    assert "<b>50.0%</b> wrong labels" in report.read_text()
