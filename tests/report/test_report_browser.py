"""The report as headless Chromium lays it out, on a desktop and on a phone."""

import pytest
import reports
from chromium import chromium

pytestmark = pytest.mark.browser

SEARCHES = ("half_confirmed", "defaults_won", "two_methods", "edited", "grid", "classifier")
DESKTOP, TABLET, PHONE = 1280, 768, 360
OUT_OF_SIGHT = """
const screen = document.documentElement.clientWidth, found = [];
for (const part of document.querySelectorAll('table:not(.matrix) :is(th, td), p, dd, figcaption, img')) {
    const box = part.getBoundingClientRect(), frame = part.closest('.scroll')?.getBoundingClientRect();
    const spills = part.scrollWidth > part.clientWidth + 1 && !part.matches('.strip');
    if (spills || box.right > Math.min(frame?.right ?? screen, screen) + 1) found.push(part.outerHTML.slice(0, 200));
}
return document.documentElement.scrollWidth > screen ? ['the page', ...found] : found;
"""
# A cell's heading stands either above its column or, once the row is stacked, in the cell.
FIRST_ROW = """
const table = [...document.querySelectorAll(`#${arguments[0]} table`)].at(-1);
const isStacked = !table.tHead.checkVisibility();
const cells = [...table.tBodies[0].rows[0].cells].filter(cell => cell.checkVisibility());
const above = [...table.tHead.rows].map(row => [...row.cells].flatMap(th => Array(th.colSpan).fill(th.innerText)));
const heading = cell => isStacked
    ? JSON.parse(getComputedStyle(cell, '::before').content) : above.map(row => row[cell.cellIndex]).join(' ').trim();
return [isStacked, Object.fromEntries(cells.map(cell => [heading(cell), cell.innerText]))];
"""
MATRIX = """
const frame = document.querySelector('.matrix').parentElement;
return [frame.scrollWidth > frame.clientWidth, document.querySelector('.hint').checkVisibility()];
"""
HIDDEN_NAMES = """
const frame = document.querySelector('.matrix').parentElement;
frame.scrollLeft = frame.scrollWidth;
const isCut = name => name.scrollWidth > name.clientWidth + 1 || name.scrollHeight > name.clientHeight + 1;
const isAway = name => name.closest('tbody') && name.getBoundingClientRect().left < frame.getBoundingClientRect().left;
return [...frame.querySelectorAll('th span')].filter(name => isCut(name) || isAway(name)).map(name => name.textContent);
"""


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """Return the call that opens a search's report on a screen of some width."""
    pages = {}
    for name in SEARCHES:
        getattr(reports, name)(folder := tmp_path_factory.mktemp(name))
        pages[name] = reports.Page(folder).files[0].as_uri()

    with chromium() as browser:

        def show(name, width):
            screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            if browser.current_url != pages[name]:
                browser.get(pages[name])
                browser.execute_script("document.querySelector('details').open = true")
            return browser

        yield show


@pytest.mark.parametrize("name", SEARCHES)
def test_nothing_is_clipped_or_out_of_sight_at_any_width(show, name):
    for width in (DESKTOP, 1024, 900, TABLET, 600, 480, 412, PHONE, 320):
        assert show(name, width).execute_script(OUT_OF_SIGHT) == [], width


def test_on_a_desktop_a_leaderboard_of_many_parameters_is_a_table_with_whole_values(show):
    is_stacked, row = show("half_confirmed", DESKTOP).execute_script(FIRST_ROW, "leaderboard")
    assert not is_stacked
    assert "bottleneck=128" in row["Settings"].split()
    is_stacked, row = show("two_methods", DESKTOP).execute_script(FIRST_ROW, "leaderboard")
    assert (is_stacked, row["method"], row["lr"]) == (False, "pre", "0.01")


@pytest.mark.parametrize("section", ["verdict", "table-for-a-paper", "leaderboard"])
def test_a_phone_shows_every_value_of_a_desktops_table_under_its_heading(show, section):
    is_stacked, on_desktop = show("grid", DESKTOP).execute_script(FIRST_ROW, section)
    assert not is_stacked
    filled = {heading: text for heading, text in on_desktop.items() if text != "-"}
    assert show("grid", PHONE).execute_script(FIRST_ROW, section) == [True, filled]
    assert any("New" in heading for heading in filled)


def test_a_confusion_matrix_says_so_where_it_scrolls(show):
    assert show("classifier", DESKTOP).execute_script(MATRIX) == [False, False]
    assert show("classifier", PHONE).execute_script(MATRIX) == [True, True]


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_confusion_matrix_cuts_no_name_and_keeps_its_rows_names_in_sight(show, width):
    assert show("classifier", width).execute_script(HIDDEN_NAMES) == []


def test_the_page_follows_a_dark_setting(show):
    browser, read = show("two_methods", DESKTOP), "return getComputedStyle(document.body).backgroundColor"
    for scheme, ground in (("dark", "rgb(20, 23, 27)"), ("light", "rgb(255, 255, 255)")):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        assert browser.execute_script(read) == ground


def test_reruns_that_contradict_the_verdict_are_on_a_desktops_first_screen(show):
    notices = show("half_confirmed", DESKTOP).find_elements("css selector", "#verdict .notice")
    assert "trial 1 is ahead of trial 0" in notices[-1].text
    assert notices[-1].rect["y"] + notices[-1].rect["height"] < 900


def test_every_chart_is_drawn(show):
    widths = show("two_methods", PHONE).execute_script("return [...document.images].map(each => each.naturalWidth)")
    assert len(widths) == 5
    assert all(widths)
