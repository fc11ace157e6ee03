"""MLflow's UI as a user meets it: headless Chromium on a real `pretune ui`, whose store holds two searches."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from selenium import webdriver
from selenium.common import exceptions
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

import pretune
from pretune.tracking.ui import serve

pytestmark = pytest.mark.browser

WORDS, NUMBERS = ["encoder", "shared", "residual"], ["context_length", "bottleneck", "lr"]
NAME = "attributes.`Run Name`"
CHROMIUM_FLAGS = [
    "--headless=new",
    # MLflow renders only the rows and columns that fit.
    "--window-size=2600,1400",
    # Containers have neither the privileges for the sandbox, much shared memory, nor a GPU for Plotly's WebGL.
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
NOT_YET = (
    exceptions.NoSuchElementException,
    exceptions.StaleElementReferenceException,
    exceptions.ElementClickInterceptedException,
    exceptions.ElementNotInteractableException,
)
ROWS = """
const rows = [];
for (const cell of document.querySelectorAll('.ag-row .ag-cell')) {
    const row = cell.closest('.ag-row');
    const cells = rows[row.getAttribute('row-index')] ??= {id: row.getAttribute('row-id')};
    // A name's colour dot comes to hold its colour as hidden text.
    cells[cell.getAttribute('col-id')] = cell.textContent.replace(/^#[0-9a-f]{6}/i, '');
}
return rows;
"""
# The lines are on a canvas, so read what React gave the component that draws them.
CHART_LINES = """
const chart = document.querySelector('.parcoords:has(.dimension)');
return chart && chart[Object.keys(chart).find(key => key.startsWith('__reactFiber'))].return.memoizedProps.data;
"""
COMPARED_AXES = """
const plot = document.querySelector('.pcp-plot');
const titles = [...document.querySelectorAll('.pcp-plot .axis-title')].map(title => title.textContent);
return plot?.data?.[0].dimensions.filter(axis => titles.includes(axis.label)) ?? [];
"""
COMPARED_ROW = """
const head = [...document.querySelectorAll('.mlflow-compare-table th')].find(th => th.textContent === arguments[0]);
return head && [...head.parentElement.children].slice(1).map(cell => cell.textContent);
"""


class Page:
    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads

    def until(self, condition):
        return WebDriverWait(self.driver, 120, ignored_exceptions=NOT_YET).until(lambda _: condition())

    def read(self, script, *arguments):
        return self.until(lambda: self.driver.execute_script(script, *arguments))

    def click(self, xpath):
        self.until(lambda: self.driver.find_element(By.XPATH, xpath).click() or True)

    def open(self, link):
        """Return the rows of the run list, from the top."""
        self.driver.get("about:blank")
        self.driver.get(link)

        def settled():
            shown = re.search(r"(\d+) matching runs?", self.driver.find_element(By.TAG_NAME, "body").text)
            filtered = self.driver.find_element(By.CSS_SELECTOR, "[data-testid=search-box]").get_attribute("value")
            rows = self.driver.execute_script(ROWS)
            return filtered and shown and len(rows) == int(shown[1]) and all(row.get(NAME) for row in rows) and rows

        return self.until(settled)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    # With both paths given, Selenium neither downloads a browser nor sends statistics.
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.fail("These tests need chromium and chromedriver on PATH: apt-get install chromium chromium-driver")
    options, downloads = webdriver.ChromeOptions(), tmp_path_factory.mktemp("downloads")
    options.binary_location = browser
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield Page(chromium, downloads)


@pytest.fixture(scope="module")
def search(module_ray, clip_name, tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('store')}/shared.db"

    def search(**overrides):
        overrides |= {"backbone": clip_name, "views": 2, "concurrency": 1}
        return pretune.run_search(
            "encoders", overrides=overrides, out=tmp_path_factory.mktemp("out"), tracking_uri=store
        )

    return search


@pytest.fixture(scope="module")
def ours(search, images):
    """More runs than the ten that MLflow's charts show by default."""
    result = search(data=images, epochs=9, trials=12)
    assert {trial.state for trial in result.trials} == {"complete", "pruned"}
    assert {"bottleneck" in trial.params for trial in result.trials} == {True, False}
    return result


@pytest.fixture(scope="module")
def theirs(ours, search, images, ten):
    """A later search, on all the classes of two data sets."""
    return search(data=[images, ten], base_classes="all", epochs=2, trials=2)


@pytest.fixture(scope="module")
def link(ours, theirs):
    command = [sys.executable, "-m", "pretune", "ui", ours.out, "--tracking-uri", ours.tracking_uri]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.fullmatch(r"Open (\S+)\n", server.stdout.readline())[1]
        finally:
            family = [server, *server.children(recursive=True)]
            server.terminate()
            psutil.wait_procs(family, timeout=60)


def runs_of(result):
    return {run.run_id: run for run in result.trials + result.baselines + result.probes}


def on_axes(run):
    """Where a run's line must cross each axis."""
    words = {name: str(run.params.get(name, "n/a")).lower() for name in WORDS}
    return words | {name: run.params.get(name, 0) for name in NUMBERS} | {"val/h": run.val.h}


def link_from_server(link, folder):
    """Ask for a link as the user of a tracking server does."""
    links = []
    serve(folder and Path(folder), link.partition("/#")[0], None, links.append)
    return links[0]


def test_the_link_lists_this_search_alone_best_first_with_telling_names_scores_and_parameters(page, link, ours):
    rows, runs = page.open(link), runs_of(ours)
    assert sorted(row["id"] for row in rows) == sorted(runs)
    assert [float(row["metrics.`val/h`"]) for row in rows] == sorted((run.val.h for run in runs.values()), reverse=True)
    assert len({row[NAME] for row in rows}) == len(rows)
    for row in rows:
        run = runs[row["id"]]
        assert {name: float(row[f"metrics.`test/{name}`"]) for name in ("base", "new", "h", "all")} == vars(run.test)
        if run.role == "trial":
            assert row[NAME].startswith(f"trial {run.number} {'(pruned) ' * (run.state == 'pruned')}context_length=")
            assert f"encoder={run.params['encoder']}" in row[NAME]
            for name in WORDS + NUMBERS:
                assert row[f"params.`{name}`"] == str(run.params.get(name, "-")).lower()


def test_the_chart_view_draws_every_run_on_every_searched_parameter(page, link, ours):
    page.open(link)
    page.click("//label[.//input[@value='CHART']]")
    lines = {
        line.pop("uuid"): line | {name: float(line[name] or 0) for name in NUMBERS} for line in page.read(CHART_LINES)
    }
    assert lines == {run_id: on_axes(run) for run_id, run in runs_of(ours).items()}


def test_the_compare_page_and_its_parallel_coordinates_show_every_run(page, link, ours):
    page.open(link)
    page.click("//input[@aria-label='Select all runs']")
    page.click("//button[.='Compare']")
    ids, runs = page.read(COMPARED_ROW, "Run ID:"), runs_of(ours)
    assert sorted(ids) == sorted(runs)
    assert page.read(COMPARED_ROW, "bottleneck") == [str(runs[each].params.get("bottleneck", "")) for each in ids]

    page.click("//button[.='Clear All']")
    wanted = []
    for title, names in (("Parameters:", WORDS + NUMBERS), ("Metrics:", ["val/h"])):
        box = page.driver.find_element(By.XPATH, f"//div[.='{title}']/following-sibling::div[1]//input")
        for name in names:
            box.send_keys(name)
            page.click(f"//div[contains(@class, 'select-item-option-content')][.='{name}']")
            wanted.append(name)
            page.until(lambda: [axis["label"] for axis in page.read(COMPARED_AXES)] == wanted)
        box.send_keys(Keys.ESCAPE)

    axes = {axis["label"]: axis for axis in page.read(COMPARED_AXES)}
    for place, run_id in enumerate(ids):
        line = {name: axis["values"][place] for name, axis in axes.items()}
        line |= {name: axes[name]["ticktext"][line[name]] for name in WORDS}
        expected = on_axes(runs[run_id])
        assert line == expected | {name: expected[name][:10] for name in WORDS}


def test_a_prompt_downloads_with_the_bytes_of_the_folders(page, link, ours):
    page.open(link)
    page.click(f"//a[starts-with(., 'trial {ours.best.number} ')]")
    page.click("//*[@role='tab'][.='Artifacts']")
    page.click("//*[text()='prompt.safetensors']")
    page.click("//button[contains(@data-component-id, 'artifactview.tsx_337')]")
    file = page.downloads / "prompt.safetensors"
    page.until(lambda: [*page.downloads.iterdir()] == [file] and file.stat().st_size)
    assert file.read_bytes() == Path(ours.best.prompt).read_bytes()


def test_a_search_on_several_data_sets_lists_each_run_once_by_its_balanced_accuracy(page, link, theirs):
    rows, runs = page.open(link_from_server(link, theirs.out)), runs_of(theirs)
    assert all(part.run_id for trial in theirs.trials for part in trial.datasets.values())
    assert sorted(row["id"] for row in rows) == sorted(runs)
    assert [float(row["metrics.`val/balanced`"]) for row in rows] == pytest.approx(
        sorted((run.balanced.val for run in runs.values()), reverse=True), abs=0.011
    )


def test_a_store_alone_lists_all_its_searches(page, link, ours, theirs):
    rows = page.open(link_from_server(link, None))
    assert sorted(row["id"] for row in rows) == sorted(runs_of(ours) | runs_of(theirs))


def test_a_store_that_refuses_to_save_the_view_still_lists_the_right_runs(page, link, theirs, monkeypatch):
    def refuse(*_):
        raise MlflowException("Permission denied")

    link_from_server(link, theirs.out)
    MlflowClient(theirs.tracking_uri).delete_experiment_tag("1", f"mlflow.sharedViewState.{theirs.run_id}")
    monkeypatch.setattr(MlflowClient, "set_experiment_tag", refuse)
    rows = page.open(link_from_server(link, theirs.out))
    assert sorted(row["id"] for row in rows) == sorted(runs_of(theirs))
