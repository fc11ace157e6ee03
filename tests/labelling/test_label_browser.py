"""The labelling page as a user meets it: headless Chromium on a real `pretune label`, mostly by keyboard."""

import csv
import re
import signal
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urljoin

import pytest
import tiny
from chromium import chromium
from processes import PRETUNE, Program, until
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

pytestmark = pytest.mark.browser

HOSTILE = '<img src=x onerror="window.ran=1">'
CLASSES = ["cat", "dog", HOSTILE]
CARDS = """
const cards = document.getElementById('cards');
return cards.ariaBusy === 'false' && [...cards.children].map(card => ({
    path: card.querySelector('small').textContent, label: card.querySelector('strong').textContent,
    answered: card.matches('.answered'), focused: card === document.activeElement,
    loaded: card.querySelector('img').naturalWidth > 0,
}));
"""


class Page:
    def __init__(self, browser, program, file):
        self.browser, self.program, self.file = browser, program, file
        program.awaits(lambda: program.stdout.endswith("\n"))
        self.link = re.fullmatch(r"Open (\S+)\n", program.stdout)[1]
        browser.get(self.link)

    def cards(self):
        return until(lambda: self.browser.execute_script(CARDS), 60)

    def paths(self):
        return [card["path"] for card in self.cards()]

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def text(self, name):
        return self.browser.find_element(By.ID, name).text

    def saves(self, expected):
        def saved():
            rows = csv.DictReader(self.file.read_text("utf-8-sig").splitlines()) if self.file.exists() else ()
            return {row["path"].removeprefix("photos/"): row["label"] for row in rows}

        until(lambda: saved() == expected, 20)

    def labels_truly(self):
        paths = self.paths()
        self.press(*(Path(path).name[0] for path in paths))
        until(lambda: self.paths() != paths, 60)
        return {path: CLASSES[int(Path(path).name[0]) - 1] for path in paths}


@pytest.fixture(scope="module")
def browser():
    with chromium("--window-size=1400,900") as browser:
        yield browser


@pytest.fixture
def start(browser, clip_name, tmp_path):
    """Each image's name starts with the key of its class."""
    for label in range(3):
        for number in range(25):
            tiny.write_picture(tmp_path / "photos" / f"{label + 1} {number} {HOSTILE}.png", label)
    with ExitStack() as stack:

        def start(*flags):
            command = [*PRETUNE, "label", "photos", "--backbone", clip_name, *flags]
            program = stack.enter_context(Program(command, tmp_path / f"{len(flags)}.log", cwd=tmp_path))
            return Page(browser, program, tmp_path / "photos-labels.csv")

        yield start


def test_every_key_works_names_stay_text_and_a_kill_loses_nothing(start, browser):
    page = start("--classes", "cat,dog", "--classes", HOSTILE)
    cards, paths = page.cards(), page.paths()
    assert [(card["focused"], card["loaded"]) for card in cards] == [(True, True)] + [(False, True)] * 11
    assert page.text("accuracy") == "Not known yet"

    page.press(Keys.ENTER, "3", "n", "s", "/", "fox", Keys.ENTER, "/", "do", Keys.ENTER)
    said = dict(zip(paths, [cards[0]["label"], HOSTILE, "(none)", "", "fox", "dog"], strict=False))
    page.saves(said)
    until(lambda: "fox" in page.text("classes"), 20)
    page.press("u", "u")
    page.saves(said := {path: said[path] for path in paths[:4]})
    assert [card["answered"] for card in page.cards()] == [True] * 4 + [False] * 8
    page.press(Keys.LEFT, "2", "z")
    page.saves(said := said | {paths[3]: "dog"})
    assert browser.find_element(By.CSS_SELECTOR, "[aria-current=true] img").size["width"] > 600
    page.press(Keys.ESCAPE, "a")
    page.saves(said := said | {card["path"]: card["label"] for card in cards[4:]})
    until(lambda: not {*page.paths()} & {*paths}, 60)
    page.press("u")
    until(lambda: page.paths() == paths, 20)
    page.saves(said := {path: said[path] for path in paths[:4]})
    assert HOSTILE in page.text("classes")
    assert browser.execute_script("return window.ran") is None
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert all(name.startswith(page.link) for name in fetched)

    page.program.kill()
    page.press("1")
    until(lambda: "That answer is not saved" in page.text("error"), 20)
    assert sum(card["answered"] for card in page.cards()) == 4
    again = start("--classes", "cat,dog", "--set", "near_copies=false", "--device", "cpu")
    assert not {*again.paths()} & {*said}
    assert again.text("progress").startswith("4 of 75 images")
    again.saves(said)


def test_the_accuracy_narrows_a_wrong_label_is_reviewed_and_a_stranger_is_refused(start, browser):
    page = start("--classes", ",".join(CLASSES))
    wrong = next(path for path in page.paths() if path.startswith("1"))
    said = page.labels_truly() | page.labels_truly()
    until(lambda: "on 4 random images" in page.text("basis"), 20)
    assert page.text("accuracy") == "100% (51% to 100%)"
    page.press("r")
    until(lambda: "at random" in page.text("lead"), 20)
    said |= page.labels_truly()
    until(lambda: int(re.search(r"on (\d+)", page.text("basis"))[1]) > 10, 20)

    page.file.write_text(re.sub(rf"(?m)^(.*{re.escape(wrong[:5])}.*),cat,", r"\1,dog,", page.file.read_text()))
    page.press("v")
    until(lambda: page.paths() == [wrong], 20)
    assert page.cards()[0]["label"] == "dog"
    browser.find_element(By.CSS_SELECTOR, "#classes button").click()
    page.saves(said)
    until(lambda: page.text("lead") == "No suspect labels are left.", 20)

    browser.get(urljoin(page.link, "/images/0"))
    assert "lacks the secret" in browser.page_source
    page.program.process.send_signal(signal.SIGINT)
    assert "--data photos-labels.csv --unlabelled photos" in page.program.ends(130).stderr
