"""The review of tags, in a real browser."""

from playwright.sync_api import expect
from support.browser import assert_accessible, list_tiles, press_keys, save_grid, wait_until_idle
from support.tags import write_tagged_data

import coteach
from coteach.review.session import Session


def read_verdicts(run):
    (store := Session(run.directory, run.findings).store).refresh()
    return {(d.image, d.tag): d.label == d.tag for d in store.resolution.tags.values()}


def test_a_decision_settles_the_tags_that_were_shown(tiny, tmp_path, start_server, open_page):
    true, wrong = write_tagged_data(tmp_path / "data")
    run = coteach.audit(tmp_path / "data/labels.csv", tmp_path / "run", **tiny)
    page = open_page(start_server(run.directory), "")
    page.click("#work-pairs button")
    expect(page.locator("#tag-question")).to_have_text("These probably also show: red")
    tiles = list_tiles(page)
    assert set(tiles) == {name for name, tag in wrong if tag == "red"}
    assert_accessible(page)
    page.locator(".mark").first.click()
    save_grid(page)
    expect(page.locator("#done .primary")).to_contain_text("Next pair")
    expected = {(name, "red"): name != tiles[0] for name in tiles}
    assert read_verdicts(run) == expected

    page = open_page(start_server(run.directory))
    expect(page.locator("#counts")).to_contain_text(f"{len(tiles)} of {len(wrong)}")
    name = page.locator("#name").inner_text()
    ticked = page.locator("#tags :checked").evaluate_all("boxes => boxes.map(box => box.value)")
    assert set(ticked) == true[name]
    assert_accessible(page)
    page.click("#tags [value=red]")
    press_keys(page, "a")
    decided = {(name, tag): tag in true[name] ^ {"red"} for tag in ("red", "green", "blue")}
    assert read_verdicts(run) == expected | decided
    press_keys(page, "u")
    assert read_verdicts(run) == expected

    page.click("[data-view=history]")
    expect(page.locator("#history-entries li")).to_have_count(len(tiles))
    page.locator("#history-entries li", has_text="kept").get_by_text("Reverse").click()
    wait_until_idle(page)
    expect(page.locator("#history-entries li", has_text="kept")).to_have_count(0)
    assert read_verdicts(run) == dict.fromkeys(expected, True)
