"""MLflow's UI as a user meets it: headless Chromium on a real `pretune ui`, and on a tracking server.

They share one store, which holds three searches.
"""

import http.client
import math
import re
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from chromium import chromium
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from processes import PRETUNE, Program
from selenium.common import exceptions
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from services import MlflowServer
from watching import Spy

from pretune.config.request import load_definition
from pretune.search import driver
from pretune.store.run import label
from pretune.tracking import tracker
from pretune.tracking.ui import serve
from pretune.tracking.view import View
from pretune.training.workers import InProcessExecutor

pytestmark = pytest.mark.browser

WORDS, NUMBERS = ["encoder", "shared", "residual"], ["context_length", "bottleneck", "lr"]
NAME, WINNER = "attributes.`Run Name`", "★ winner: "
CHART_BUTTON = "//label[.//input[@value='CHART']]"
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
    if (!cell.getAttribute('col-id').includes('`')) continue;  // a tick box, or a time that keeps changing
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
CURVES = """
const plots = [...document.querySelectorAll('.js-plotly-plot')];
const lines = plots.flatMap(plot => plot.data ?? []).filter(line => line.metricKey === 'train/loss');
return lines.length && Object.fromEntries(lines.map(line => [line.uuid, line.x]));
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
        return WebDriverWait(self.driver, 120, 0.1, ignored_exceptions=NOT_YET).until(lambda _: condition())

    def read(self, script, *arguments):
        return self.until(lambda: self.driver.execute_script(script, *arguments))

    def click(self, xpath):
        self.until(lambda: self.driver.find_element(By.XPATH, xpath).click() or True)

    def open(self, link):
        self.driver.get("about:blank")
        self.driver.get(link)
        return self.rows()

    def rows(self):
        """Return those of the run list, from the top."""

        def settled():
            shown = re.search(r"(\d+) matching runs?", self.driver.find_element(By.TAG_NAME, "body").text)
            filtered = self.driver.find_element(By.CSS_SELECTOR, "[data-testid=search-box]").get_attribute("value")
            rows = self.driver.execute_script(ROWS)
            return filtered and shown and len(rows) == int(shown[1]) and all(row.get(NAME) for row in rows) and rows

        return self.until(settled)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    downloads = tmp_path_factory.mktemp("downloads")
    # MLflow renders only the rows and columns that fit.
    with chromium("--window-size=2600,1400", downloads=downloads) as browser:
        yield Page(browser, downloads)


@pytest.fixture(scope="module")
def search(clip_name, images):
    def search(out, tracking_uri, observer=None, space="pre", **overrides):
        definition = load_definition(
            space, {"data": images, "backbone": clip_name, "views": 2, "concurrency": 1} | overrides
        )
        return driver.search(definition, out, tracking_uri, observer or Spy(), executor=InProcessExecutor(gpu=False))

    return search


@pytest.fixture(scope="module")
def watched(search, page, tmp_path_factory):
    """A search, the `pretune ui` that was started in the middle of its first trial, and what that showed then."""
    home, seen = tmp_path_factory.mktemp("watched"), SimpleNamespace()

    def look(run):
        if (label(run), run.epochs) != ("trial 0", 6):
            return
        ui = stack.enter_context(Program([*PRETUNE, "ui", home / "out"], home / "ui.log"))
        ui.awaits(lambda: ui.stdout.endswith("\n"))
        seen.ui, seen.link = ui, re.fullmatch(r"Open (\S+)\n", ui.stdout)[1]
        seen.rows = page.open(seen.link)
        page.click(CHART_BUTTON)
        seen.curves = page.read(CURVES)

    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pretune.training.workers.CHECKPOINT_SECONDS", 0)
            patch.setattr("pretune.training.workers._CHECKPOINT_BYTES_A_SECOND", math.inf)
            patch.setattr(tracker, "CURVE_SECONDS", 0)
            patch.setattr(tracker, "_CURVE_FACTOR", 0)
            search(home / "out", None, Spy(look), epochs=9, trials=1)
        seen.result = search(home / "out", None, epochs=9, trials=12)
        yield seen


@pytest.fixture(scope="module")
def ours(watched):
    """More runs than the ten that MLflow's charts show by default."""
    assert {trial.state for trial in watched.result.trials} == {"complete", "pruned"}
    assert {"bottleneck" in trial.params for trial in watched.result.trials} == {True, False}
    return watched.result


@pytest.fixture(scope="module")
def server(ours, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    server = MlflowServer(home, ours.tracking_uri, home / "artifacts")
    with server.start():
        yield server.url


@pytest.fixture(scope="module")
def theirs(search, server, images, ten, tmp_path_factory):
    """A search on all the classes of two data sets."""
    return search(tmp_path_factory.mktemp("theirs"), server, data=[images, ten], base_classes="all", epochs=2, trials=2)


@pytest.fixture(scope="module")
def grid(search, server, tmp_path_factory):
    """One of its cells diverges, on both seeds."""
    given = {"sampler": "grid", "lr": [0.002, 0.1, 1e30], "seeds": [1, 2], "epochs": 3, "objective": "base"}
    return search(tmp_path_factory.mktemp("grid"), server, space=None, **given)


@pytest.fixture(scope="module")
def link(watched, theirs, grid):
    return watched.link


def runs_of(result):
    return {run.run_id: run for run in result.trials + result.baselines + result.probes}


def on_axes(run, scores=("h",)):
    """Where a run's line must cross each axis."""
    words = {name: str(run.params.get(name, "n/a")).lower() for name in WORDS}
    numbers = {name: run.params.get(name, 0) for name in NUMBERS}
    return words | numbers | {f"val/{name}": getattr(run.val, name) for name in scores}


def link_from_server(server, folder, note=print):
    """Ask for a link as the user of a tracking server does."""
    links = []
    serve(folder and Path(folder), server, None, links.append, note)
    return links[0]


def test_a_running_search_shows_its_trial_with_its_parameters_and_its_curve_so_far(watched, ours):
    trial = ours.trials[0]
    assert sorted(row["id"] for row in watched.rows) == sorted(run.run_id for run in [*ours.baselines, trial])
    [row] = [row for row in watched.rows if row["id"] == trial.run_id]
    assert (row["params.`lr`"], row["metrics.`test/h`"]) == (str(trial.params["lr"]), "-")
    assert watched.curves[trial.run_id] == [1, 2, 3, 4, 5]


def test_the_link_lists_this_search_alone_best_first_with_telling_names_scores_and_parameters(page, link, ours):
    rows, runs = page.open(link), runs_of(ours)
    assert sorted(row["id"] for row in rows) == sorted(runs)
    assert [float(row["metrics.`val/h`"]) for row in rows] == sorted((run.val.h for run in runs.values()), reverse=True)
    assert len({row[NAME] for row in rows}) == len(rows)
    assert [row["id"] for row in rows if row[NAME].startswith(WINNER)] == [ours.winner.run_id]
    for row in rows:
        run, name = runs[row["id"]], row[NAME].removeprefix(WINNER)
        assert {half: float(row[f"metrics.`test/{half}`"]) for half in ("base", "new", "h", "all")} == vars(run.test)
        if run.role == "trial":
            assert name.startswith(f"trial {run.number} {'(pruned) ' * (run.state == 'pruned')}context_length=")
            assert f"encoder={run.params['encoder']}" in name
            for parameter in WORDS + NUMBERS:
                assert row[f"params.`{parameter}`"] == str(run.params.get(parameter, "-")).lower()


def test_back_and_reload_keep_the_columns_and_the_chart_of_every_run_with_base_new_and_h(page, link, ours):
    rows = page.open(link)
    page.click("//button[.='Override saved view']")
    page.click(f"//a[starts-with(., '{WINNER}')]")
    page.click("//*[@role='tab'][.='Overview']")
    page.driver.back()
    assert page.rows() == rows
    page.driver.refresh()
    assert page.rows() == rows

    page.click(CHART_BUTTON)
    page.driver.refresh()
    lines = {
        line.pop("uuid"): line | {name: float(line[name] or 0) for name in NUMBERS} for line in page.read(CHART_LINES)
    }
    assert lines == {run_id: on_axes(run, ("base", "new", "h")) for run_id, run in runs_of(ours).items()}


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


def test_the_winners_page_has_the_verdict_and_the_switch_that_ui_names_keeps_the_training_pages(page, link, watched):
    def open_the_winner():
        page.open(link)
        page.click(f"//a[starts-with(., '{WINNER}')]")
        page.until(lambda: "Other runs may have higher scores" in page.driver.find_element(By.TAG_NAME, "body").text)
        return "Judges" in page.driver.find_element(By.TAG_NAME, "body").text

    page.open(link)
    page.driver.execute_script("localStorage.clear()")
    assert "press 'Model training'" in watched.ui.stderr
    assert open_the_winner()
    page.click("//*[@role='button'][.='Model training']")
    assert not open_the_winner()


def test_a_prompt_downloads_with_the_bytes_of_the_folders(page, link, ours):
    page.open(link)
    page.click(f"//a[starts-with(., '{WINNER}trial {ours.best.number} ')]")
    page.click("//*[@role='tab'][.='Artifacts']")
    page.click("//*[text()='prompt.safetensors']")
    page.click("//button[contains(@data-component-id, 'artifactview.tsx_337')]")
    file = page.downloads / "prompt.safetensors"
    page.until(lambda: [*page.downloads.iterdir()] == [file] and file.stat().st_size)
    assert file.read_bytes() == Path(ours.best.prompt).read_bytes()


def test_ui_answers_only_under_its_own_name_and_has_no_assistant(link):
    def status(path, **headers):
        with closing(http.client.HTTPConnection(urlsplit(link).netloc, timeout=60)) as connection:
            connection.request("GET", urlsplit(link).path + path[1:], headers=headers)
            return connection.getresponse().status

    assert [
        status("/"),
        status("/static-files/index.html"),
        status("/static-files/index.html", Host="other.invalid"),
    ] == [200, 200, 403]
    assert status("/ajax-api/3.0/mlflow/assistant/config") == 404


def test_without_the_secret_no_path_of_mlflow_answers_and_nothing_else_gives_it_away(link, watched, ours):
    from mlflow.server import app

    address, secret = urlsplit(link), urlsplit(link).path.strip("/")

    def status(method, path, **headers):
        with closing(http.client.HTTPConnection(address.netloc, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            return connection.getresponse().status

    routes = {(method, re.sub("<.*?>", "x", rule.rule)) for rule in app.url_map.iter_rules() for method in rule.methods}
    assert routes >= {("GET", "/health"), ("POST", "/graphql"), ("GET", "/static-files/x"), ("GET", "/get-artifact")}
    assert {status(*route) for route in [*routes, ("GET", "/no/such/path"), ("OPTIONS", "*")]} == {403}
    assert status("GET", "/", Connection="Upgrade", Upgrade="websocket") == 403

    family = watched.ui.family()
    sockets = [each for process in family for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {each.laddr for each in sockets} == {("127.0.0.1", address.port)}
    assert secret not in str([(each.cmdline(), each.environ()) for each in family]) + watched.ui.stderr
    assert not any(secret.encode() in file.read_bytes() for file in Path(ours.out).rglob("*") if file.is_file())

    assert MlflowClient(f"http://{address.netloc}/{secret}").get_run(ours.run_id).info.status == "FINISHED"


def test_mlflows_pages_keep_the_secret_in_every_request_and_leave_no_cookie_with_it(page, link, ours):
    assert len(page.open(link)) == len(runs_of(ours))
    requests = page.driver.execute_script("return performance.getEntriesByType('resource')")
    assert [each["name"] for each in requests if each["responseStatus"] == 403] == []
    assert urlsplit(link).path.strip("/") not in str(page.driver.get_cookies())


def test_a_search_on_several_data_sets_lists_each_run_once_by_its_balanced_accuracy(page, server, theirs):
    rows, runs = page.open(link_from_server(server, theirs.out)), runs_of(theirs)
    assert all(part.run_id for trial in theirs.trials for part in trial.datasets.values())
    assert sorted(row["id"] for row in rows) == sorted(runs)
    assert [float(row["metrics.`val/balanced`"]) for row in rows] == pytest.approx(
        sorted((run.balanced.val for run in runs.values()), reverse=True), abs=0.011
    )


def test_a_grid_on_a_server_is_sorted_by_its_objective_with_failures_last_and_its_view_can_be_kept(page, server, grid):
    notes, runs = [], runs_of(grid)
    rows = page.open(link_from_server(server, grid.out, notes.append))
    assert sorted(row["id"] for row in rows) == sorted(runs)
    assert len({row[NAME] for row in rows}) == len(rows)
    assert [runs[row["id"]].state for row in rows] == ["complete"] * (len(rows) - 2) + ["failed"] * 2
    scores = sorted((run.val.base for run in runs.values() if run.state == "complete"), reverse=True)
    assert [float(row["metrics.`val/base`"]) for row in rows[:-2]] == scores != scores[::-1]

    [button] = re.findall("'(.*)'", notes[-1])
    page.click(f"//button[.='{button}']")
    page.driver.refresh()
    assert page.rows() == rows
    page.click(CHART_BUTTON)
    assert {line["uuid"] for line in page.read(CHART_LINES)} == {row["id"] for row in rows[:-2]}


def test_a_store_alone_lists_all_its_searches(page, server, ours, theirs, grid):
    rows = page.open(link_from_server(server, None))
    assert sorted(row["id"] for row in rows) == sorted(runs_of(ours) | runs_of(theirs) | runs_of(grid))


def test_a_store_that_refuses_to_save_the_view_still_lists_the_right_runs(page, server, ours, monkeypatch):
    def refuse(*_):
        raise MlflowException("Permission denied")

    monkeypatch.setattr(View, "key", "not saved yet")
    monkeypatch.setattr(MlflowClient, "set_experiment_tag", refuse)
    link = link_from_server(server, ours.out)
    assert "viewStateShareKey" not in link
    assert sorted(row["id"] for row in page.open(link)) == sorted(runs_of(ours))
