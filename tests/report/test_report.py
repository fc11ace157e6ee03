"""The report, on folders that are made by hand or trained in this process."""

import csv
import io
import os
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import tiny
from markdown_it import MarkdownIt
from PIL import Image
from reports import LISTING, ZERO_SHOT, Page, by_hand
from watching import Spy

import pretune
from pretune.config.request import load_definition
from pretune.config.space import Choice, Range
from pretune.data.listing import Listing
from pretune.data.sources import load_dataset
from pretune.decision.groups import Spread
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.parts.core.registry import BUILT_IN
from pretune.report.page.course import working_times
from pretune.report.page.parameters import VarianceAnalysis
from pretune.report.page.writing import log_report, write_report
from pretune.report.sheets import Number, Sheet, as_csv, as_latex, as_markdown, signed
from pretune.results import Score
from pretune.search.preparation import Inputs
from pretune.store.folder import SearchFolder
from pretune.store.run import PROBE, Run
from pretune.tracking.store import connect, folder_uri
from pretune.tracking.tracker import SearchTracker
from pretune.training.group import TrainerGroup

AWKWARD = ["<script>alert(1)</script>", "=1+1", r"$\frac{a}$ & 50% _b_ #1", "[猫](http://x) | `c` *d* ~e^"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Zero-shot and two trials, on classes with awkward names."""
    home = tmp_path_factory.mktemp("trained")
    clip_name = tiny.write_open_clip(home / "model", text={"context_length": 77})
    data, folder = tiny.write_images(home / "data", AWKWARD), SearchFolder(home / "search")
    definition = load_definition("pre", {"data": data, "backbone": clip_name, "epochs": 3, "views": 1, "trials": 2})
    whole = Inputs(definition, Spy())
    inputs = whole.first
    folder.save_manifest(replace(whole.manifest(), planned=2), inputs.listings)
    [tasks] = inputs.tasks(definition.settings.draws).values()
    trials = [
        ("trial", at, inputs.fill(BUILT_IN.configure({"epochs": 3, "lr": lr}))) for at, lr in enumerate([0.05, 0.2])
    ]
    for role, number, params in [("baseline", 0, inputs.baselines[0]), *trials]:
        run, group = (
            Run(role, number, params, 1, shots=16, draw=1),
            TrainerGroup(params, tasks, inputs.backbone.text, 1),
        )
        while not (run.curve and group.finished):
            run.curve.append(group.advance())
        run.end("complete", results := group.results())
        folder.save(replace(run, started=run.ended - 1), results)
    return SimpleNamespace(data=data, folder=folder, definition=definition, page=Page(folder.path))


def test_the_page_needs_nothing_else_and_class_names_stay_text(trained):
    page = trained.page
    assert page.spy.notes == []
    assert not {tag for tag, _ in page.tags} & {"script", "a", "iframe", "object"}
    assert all(each[key].startswith("data:") for _, each in page.tags for key in ("src", "href") if key in each)
    assert any(each.get("content", "").startswith("default-src 'none'") for _, each in page.tags)
    assert all(name in page.text["gains-by-class"] for name in AWKWARD)
    assert "select_on: val" in page.text["verdict"]
    assert "Not the published split or backbone" in page.text["verdict"]
    assert {file.suffix for file in page.files if file.stem == "leaderboard"} == {".csv", ".md", ".tex"}


def test_the_words_and_the_gains_are_those_of_the_winning_prompt(trained):
    search, page = Search.open(trained.folder.path), trained.page
    words = [(each.word, each.distance) for row in pretune.load_prompt(trained.folder.path).explain() for each in row]
    assert [(word, float(far)) for word, far in page.table("nearest-words", "Word", "Distance")] == words
    for column, run in (("Prompt", search.winner), ("Zero-shot", search.runs[0])):
        for half in ("base", "new"):
            scores = [float(score) for score, its in page.table("class-gains", column, "Half") if its == half]
            assert np.mean(scores) == pytest.approx(getattr(run.result.test, half), abs=0.01)


def test_a_moved_model_or_data_set_costs_only_its_section_until_it_is_named(trained, tmp_path):
    folder = SearchFolder(shutil.copytree(trained.folder.path, tmp_path / "copy"))
    manifest, gone = folder.manifest(), {"data": str(tmp_path / "gone"), "backbone": f"local-dir:{tmp_path}/gone"}
    folder.save_manifest(replace(manifest, settings=manifest.settings | gone), {})
    page = Page(folder.path)
    assert "--backbone" in page.text["nearest-words"]
    assert "--data" in page.text["mended-and-broken"]
    assert (len(page.spy.notes), page.thumbnails) == (2, {})
    assert not (folder.path / "report/nearest-words.csv").exists()

    page = Page(folder.path, data=[str(trained.data)], backbone=trained.definition.settings.backbone)
    assert page.text["nearest-words"] == trained.page.text["nearest-words"]
    assert [*page.thumbnails] == [*trained.page.thumbnails] != []
    assert "lacks the search's test images" in Page(folder.path, data=["digits"]).text["mended-and-broken"]
    with pytest.raises(InputError, match="given 2 times, but this search has 1"):
        Page(folder.path, data=["digits", "digits"])

    for file in folder.path.rglob("*.npy"):
        file.unlink()
    assert "no predictions for test images" in Page(folder.path).text["gains-by-class"]


def test_the_files_go_to_the_parent_run_and_never_to_a_copys_original(trained, tmp_path, monkeypatch):
    class Forgetful(dict):
        """MLflow remembers a run's artifacts for as long as its process lives, and each command is a new one."""

        def get(self, _):
            return None

    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._artifact_repos_cache", Forgetful())
    folder, spy = SearchFolder(shutil.copytree(trained.folder.path, tmp_path / "a b")), Spy()
    search, files = Search.open(folder.path), trained.page.files
    assert log_report(search, files, None, spy) is None
    assert not (folder.path / "mlflow.db").exists()

    store = connect(folder_uri(folder.path))
    assert log_report(search, files, None, spy) is None
    tracker = SearchTracker(store, search)
    tracker.parent.begin()
    parent = tracker.run_id
    copy = Search.open(shutil.copytree(folder.path, tmp_path / "copy"))
    assert log_report(copy, files, None, spy) == parent
    assert not [*folder.path.glob("mlflow-artifacts/**/report.html")]
    assert [*copy.folder.path.glob("mlflow-artifacts/**/report.html")]
    assert [re.search("There is no|has no run", note)[0] for note in spy.notes] == ["There is no", "has no run"]

    assert log_report(search, files, None, spy) == parent
    assert log_report(copy, files[:1], store.uri, spy, upload_images=True) == parent
    logged = Path(store.client.download_artifacts(parent, "report", tmp_path))
    assert {each.name: each.read_bytes() for each in logged.iterdir()} == {f.name: f.read_bytes() for f in files}


def test_the_command_reports_on_a_running_search(cli, tmp_path):
    add = by_hand(tmp_path / "search")
    add("trial", 0, (50, 50), (50, 50), state="pruned", epochs=2)
    add("trial", 1, None, state="running")
    with SearchFolder(tmp_path / "search").locked():
        done = cli("report", "search", "--out", "elsewhere")
    assert f"Report: {tmp_path}/elsewhere/report.html" in done.stdout
    assert "not logged to MLflow" in done.stderr
    page = (tmp_path / "elsewhere/report.html").read_text()
    assert "1 of its 2 trials have ended" in page
    assert "There is no winner yet." in page


def test_validation_alone_ranks_and_a_pruned_trial_is_neither_ranked_nor_on_the_front(tmp_path):
    add = by_hand(tmp_path, trials=6, lr={"low": 0.001, "high": 0.1, "log": True})
    add("baseline", 0, (40, 40), (40, 40), params=ZERO_SHOT, epochs=1)
    add("trial", 0, (60, 60), (99, 99))
    add("trial", 1, (70, 70), (50, 50))
    add("trial", 2, (95, 95), (95, 95), state="pruned", epochs=2)
    add("trial", 3, (90, 50), (80, 80))
    add("trial", 4, None, state="failed", error="It <b>diverged</b>.")
    add("trial", 5, (30, 30), (30, 30), state="pruned", epochs=3)
    page = Page(tmp_path)
    assert page.table("leaderboard", "Rank", "Run", "Val H", "Test H", "lr") == [
        ("1", "trial 1", "70.0", "50.0", "0.01"),
        ("2", "trial 3", "64.29", "80.0", "0.01"),
        ("3", "trial 0", "60.0", "99.0", "0.01"),
        ("", "trial 5", "30.0", "30.0", "0.01"),
        ("", "trial 2", "95.0", "95.0", "0.01"),
        ("", "trial 4", "", "", "0.01"),
        ("", "zero-shot 'a <i>{}</i> $^$'", "40.0", "40.0", ""),
    ]
    assert page.table("pareto-front", "Run") == [("trial 1",), ("trial 3",)]
    assert page.table("rungs", "Epoch", "Trials judged", "Cut") == [("2", "5", "1"), ("3", "4", "1"), ("5", "3", "0")]
    assert page.table("comparisons", "Best", "Difference") == [("trial 1", "10.0")]
    assert page.table("effects", "Value", "Trials", "Pruned", "Failed", "Median val", "Best val") == [
        ("0.00631 to 0.0158", "6", "2", "1", "64.29", "70.0")
    ]
    assert "Too few trials" in page.text["parameters"]
    assert "trial 4: It <b>diverged</b>." in page.text["verdict"]
    assert "unfinished" not in page.text["verdict"]


def test_a_grid_over_shots_is_neither_ranked_nor_called_unfinished(tmp_path):
    add = by_hand(tmp_path, sampler="grid", shots=[4, 16], lr=0.01)
    add("trial", 0, (50, 50), (50, 50), shots=4)
    add("trial", 1, (70, 70), (70, 70))
    page = Page(tmp_path)
    assert "a list of shots, and has no winner" in page.text["verdict"]
    assert "Nothing was chosen" in page.text["verdict"]
    assert "finish" not in "".join(page.text.values())
    assert page.table("leaderboard", "Run") == [("trial 0",), ("trial 1",)]


def test_a_search_without_a_run_and_a_stored_one_have_reports(tmp_path):
    by_hand(tmp_path / "empty")
    assert "0 of its 2 trials" in Page(tmp_path / "empty").text["verdict"]
    page = Page(Path(__file__).parents[1] / "stored/search-v1", out=tmp_path / "old")
    assert "Best on one seed, unconfirmed: trial 3, with test H 21.8." in page.text["verdict"]
    assert "unfinished" not in page.text["verdict"]
    assert len(page.table("class-gains", "Class")) == 10
    with pytest.raises(InputError, match="use another --out"):
        Page(tmp_path / "empty", out=page.files[0])


def test_on_all_classes_it_shows_balanced_accuracy_and_the_probe(tmp_path):
    add = by_hand(tmp_path, {"toy": replace(LISTING, base_count=4)}, base_classes="all")
    add("trial", 0, (70,), (61,))
    add("probe", 0, (80,), (91,), params=PROBE)
    page = Page(tmp_path)
    assert page.table("leaderboard", "Run", "Val balanced", "Test balanced", "Test accuracy") == [
        ("trial 0", "70.0", "60.0", "61.0"),
        ("linear probe", "80.0", "90.0", "91.0"),
    ]
    assert "Against linear probe: -30.0" in page.text["verdict"]
    assert "New" not in " ".join(page.text[part] for part in page.text if part not in ("", "settings"))


def test_on_base_folds_only_a_refitted_trial_has_test_scores(tmp_path):
    add = by_hand(tmp_path, select_on="base_folds")
    add("trial", 0, (70, 70), proposer="random")
    add("trial", 1, (60, 60), proposer="random")
    page = Page(tmp_path)
    assert "not yet refitted" in page.text["verdict"]
    assert "stand in for New" in page.text["base-against-new"]
    add("refit", 0, (71, 71), (55, 55), source=0)
    assert Page(tmp_path).table("leaderboard", "Val H", "Test H", "select_on") == [
        ("70.0", "55.0", "base_folds"),
        ("60.0", "", "base_folds"),
    ]


def test_a_grid_has_the_papers_table_with_both_averages_of_h(tmp_path):
    grid = {"sampler": "grid", "select_on": "none", "seeds": [1, 2], "shots": [4, 16], "asha": False, "trials": 8}
    add = by_hand(tmp_path, {"one": LISTING, "two": LISTING}, **grid)
    add("trial", 0, (50, 50), [(78, 40), (40, 80)], shots=4, draw=1)
    add("trial", 1, (60, 60), [(82, 40), (40, 80)], shots=4, draw=2)
    page = Page(tmp_path)
    assert page.table("spreads", "Data", "Base mean", "Base sd", "H of means", "Mean of Hs") == [
        ("one", "80.0", "2.83", "53.33", ""),
        ("two", "40.0", "0.0", "53.33", ""),
        ("average", "60.0", "1.41", "60.0", "53.33"),
    ]
    assert page.table("leaderboard", "Run", "Shots", "Seed") == [("trial 0", "4", "1"), ("trial 1", "4", "2")]
    assert "2 of its 8 trials" in page.text["verdict"]
    assert "select_on: none, and has no winner" in page.text["verdict"]


def test_thumbnails_are_the_images_that_changed_of_digits_videos_and_files_with_any_name(tmp_path):
    data = tiny.write_folders(tmp_path / "mixed", dict.fromkeys("ab", 3))
    Image.new("RGB", (640, 320), "red").save(data / "a" / os.fsdecode(b"caf\xe9.png"))
    with av.open(str(data / "b/clip.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=5, width=48, height=48)
        for frame in (av.VideoFrame.from_image(Image.new("RGB", (48, 48), "blue")), None):
            container.mux(stream.encode(frame))
    digits = [each.name for each in load_dataset("digits").test[:4]]
    mixed = [os.fsdecode(b"a/caf\xe9.png"), "b/clip.mp4", "a/0.png", "b/0.png"]
    listings = {name: Listing(["a", "b"], 2, images, [0, 1, 0, 1]) for name, images in (("m", mixed), ("d", digits))}
    add = by_hand(tmp_path / "search", listings, data=[str(data), "digits"])
    add("baseline", 0, (10,), [(50,)] * 2, params=ZERO_SHOT, given=[0, 0, 1, 0])
    add("baseline", 1, (50,), [(50,)] * 2, params=ZERO_SHOT | {"template": "{}"}, given=[1, 1, 0, 0])
    add("trial", 0, (60,), [(50,)] * 2, given=[0, 0, 0, 0])
    page = Page(tmp_path / "search")
    assert [*page.thumbnails] == [r"a/caf\udce9.png", "b/clip.mp4", *digits[:2]]
    photo, video, digit, _ = page.thumbnails.values()
    assert (photo.size, video.size, digit.size) == ((160, 80), (48, 48), (8, 8))
    assert (np.argmax(photo.getpixel((9, 9))), np.argmax(video.getpixel((9, 9)))) == (0, 2)
    assert re.findall(r"(\w+): 1 of 4", page.text["mended-and-broken"]) == ["Mended", "Broken"] * 2
    assert page.table("class-gains", "Data", "Class", "Gain")[:2] == [("m", "a", "50.0"), ("m", "b", "-50.0")]


def test_two_thousand_trials_make_a_small_page_and_whole_tables(tmp_path):
    add, chance = by_hand(tmp_path, lr={"low": 0.001, "high": 0.1, "log": True}, shared=[True, False]), random.Random(0)
    add("trial", 0, (50, 50), (50, 50))
    stored = Search.open(tmp_path)
    [first], runs = stored.runs, []
    for number in range(2000):
        params = first.params | {"lr": 10 ** chance.uniform(-3, -1), "shared": chance.random() < 0.5}
        h = round(50 + 10 * params["shared"] + chance.gauss(0, 2), 2)
        result = replace(first.result, val=Score(h, h, h), objective=h)
        runs.append(replace(first, number=number, params=params, results={"toy": result}))
    page, *_ = write_report(replace(stored, runs=runs), None, Spy())
    assert page.stat().st_size < 700_000
    assert len(page.with_name("leaderboard.csv").read_text().splitlines()) == 2001
    _, shared, lr = csv.reader(page.with_name("importance.csv").read_text().splitlines())
    # Two groups that do not overlap explain three quarters of the variance of ranks.
    assert (shared[0], float(shared[1]), shared[3]) == ("shared", pytest.approx(75, abs=1), "matters")
    assert (lr[0], lr[3]) == ("lr", "within noise")


def test_importance_credits_neither_a_fellow_traveller_nor_a_child_for_its_parent():
    searched = {"encoder": Choice(("mlp", "none")), "bottleneck": Choice((1, 2)), "layers": Choice((1, 2))}
    searched |= {"lr": Range(0.001, 0.1, log=True), "shared": Choice((True, False)), "unused": Choice((1, 2))}
    chance, trials, scores = random.Random(0), [], []
    for _ in range(200):
        power, mlp = chance.uniform(-1, 1), chance.random() < 0.5
        trial = {"encoder": "mlp" if mlp else "none", "lr": 0.01 * 10**power}
        trial["shared"] = (abs(power) < 0.5) == (chance.random() < 0.9)
        trial |= {"bottleneck": chance.choice((1, 2)), "layers": chance.choice((1, 2))} if mlp else {}
        trials.append(trial)
        scores.append(2 * mlp + 2 * (trial.get("layers", 1.5) - 1.5) - 4 * power**2 + chance.gauss(0, 0.5))
    found = VarianceAnalysis(searched, trials).importances(np.array(scores))
    assert {name for name, each in found.items() if not each.within_noise} == {"encoder", "layers", "lr"}
    assert {name for name, each in found.items() if each.share < 0.5} == {"bottleneck", "shared"}
    assert found["encoder"].share == pytest.approx(100 / np.var(scores), rel=0.2)


def test_noise_seldom_makes_any_parameter_matter():
    generator, searched = np.random.default_rng(0), {name: Choice((0, 1, 2)) for name in "abcde"}
    model = VarianceAnalysis(
        searched, [dict(zip(searched, row, strict=True)) for row in generator.integers(0, 3, (24, 5))]
    )
    found = (model.importances(generator.permutation(24).astype(float)) for _ in range(400))
    assert 0.01 < np.mean([not all(each.within_noise for each in one.values()) for one in found]) < 0.08


def test_the_clock_stops_while_nothing_runs_and_counts_parallel_runs_once():
    spans = [(1000, 1030), (1010, 1020), (90_000, 90_005)]
    runs = [Run("trial", at, {}, 1, None, "complete", *span) for at, span in enumerate(spans)]
    times = working_times([*runs, Run("trial", 3, {}, 1, started=5000)])
    assert [(seconds, run.number) for seconds, run in times] == [(20, 1), (30, 0), (35, 2)]


def test_in_csv_formulas_become_text_and_numbers_stay_numbers():
    rows = [["=1+1", signed(-2.5), Spread(70.25, 1.5), Number(1e-5, "tiny")], ["-a,\n\udce9", -1.0, None, 3]]
    assert [*csv.reader(io.StringIO(as_csv(Sheet(["@x", "Gain", "H", "lr"], rows))))] == [
        ["'@x", "Gain", "H mean", "H sd", "lr"],
        ["'=1+1", "-2.5", "70.25", "1.5", "1e-05"],
        [r"'-a,\n\udce9", "-1.0", "", "", "3"],
    ]


def test_markdown_renders_any_name_as_itself():
    names = [*AWKWARD, r"a\|b", "&amp; ~~c~~ ![d](e)"]
    tokens = MarkdownIt("js-default").parse(as_markdown(Sheet(["Class"], [[name] for name in names])))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[1:]] == [[("text", name)] for name in names]


def test_latex_escapes_its_specials_and_sets_numbers_as_numbers():
    sheet = Sheet(["Class", "H"], [[r"[a]--\b{$&%#_~^<", Spread(-1.25, 0.5)], ["猫", None]])
    assert as_latex(sheet, ["One\nline"]).splitlines()[1:] == [
        r"% One\nline",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Class & H \\",
        r"\midrule",
        r"{[}a{]}-{}-\textbackslash{}b\{\$\&\%\#\_\textasciitilde{}\textasciicircum{}\textless{} & $-$1.2 $\pm$ 0.5 \\",
        r"猫 & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
