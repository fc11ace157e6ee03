"""A researcher's loop: rows, plugins that change, a table that grows, and never the same run twice."""

import json
import re
import shutil
from dataclasses import astuple

import pytest
import tiny
import yaml
from mlflow import MlflowClient

import pretune
from pretune.decision.search import Search
from pretune.decision.table import Table
from pretune.errors import InputError
from pretune.training import workers

pytestmark = pytest.mark.usefixtures("in_process", "without_onednn", "rough_probe")

PLUGIN = '''
import pretune
from my_layers import bottleneck


class Adapter(pretune.Part):
    """An adapter."""

    name = "my_adapter"
    my_ratio = pretune.Parameter(0.2)

    def build(self, towers, classes):
        return bottleneck(towers.feature_width)

    def adapt_image(self, features):
        return features + self.my_ratio * self.weights(features)


class Mine(pretune.Part):
    family = "method"
    name = "my_ra"
    preset = {"based_on": "kgcoop", "my_adapter": True, "batch_size": 8}
'''
LAYERS = """
from torch import nn


def bottleneck(width):
    return nn.Sequential(nn.Linear(width, 4), nn.ReLU(), nn.Linear(4, width))
"""
ROWS = {
    "Adapter alone": {"method": "frozen_prompt", "my_adapter": True},
    "CoOp": {"method": "coop", "data": {"b": {"epochs": 3, "lr": 0.02}}},
    "Ours": {"method": "my_ra"},
}
RATES = {"low": 0.001, "high": 0.1, "log": True}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for at, name in enumerate("abc"):
        tiny.write_images(root / name, tiny.TEN_CLASSES[at : at + 8])
    return root


@pytest.fixture
def trained(monkeypatch):
    """The method, the data set and the seed of everything that is trained."""
    found, real = [], workers.TrainerGroup

    def counting(params, tasks, tower, seed, *others, **named):
        if params["method"] != "zeroshot":
            found.extend((params["method"], name, seed) for name in tasks)
        return real(params, tasks, tower, seed, *others, **named)

    monkeypatch.setattr(workers, "TrainerGroup", counting)
    return found


@pytest.fixture
def study(tmp_path, sets, clip_name, tracking_uri, trained, cli):
    (tmp_path / "my_idea.py").write_text(PLUGIN)
    (tmp_path / "my_layers.py").write_text(LAYERS)
    usual = {"backbone": clip_name, "plugins": ["my_idea.py"], "shots": 2, "views": 1, "seeds": [1, 2], "rows": ROWS}

    def write(data="ab", **changes):
        document = usual | {"data": [str(sets / name) for name in data], "parameters": {"epochs": 2}} | changes
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        return tmp_path / "study.yaml"

    def run(out="out", **changes):
        """Whatever the step, `check` foresees what `search` counts, and that is what is trained."""
        file = write(**changes)
        foreseen = cli("check", "--space", file, "--out", tmp_path / out).stderr
        trained.clear()
        result = pretune.run_search(file, out=tmp_path / out, tracking_uri=tracking_uri)
        assert str(result.tally) in foreseen
        assert (result.finished, len(trained)) == (True, result.tally.redone + result.tally.new)
        return result

    run.write = write
    return run


def counts(result):
    """Kept, taken, redone and new."""
    return astuple(result.tally)[:4]


def scores(folder):
    return {(line.name, line.shots): line.figures for line in Table.of(Search.open(folder)).lines}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_each_step_of_the_loop_trains_only_what_it_must(study, trained, tmp_path, tracking_uri):
    first = study()
    assert counts(first) == (0, 0, 0, 12)

    edit(tmp_path / "my_idea.py", '"""An adapter."""', '"""A residual adapter."""  # as in the paper\n')
    edit(tmp_path / "my_layers.py", "(width):", "(\n    width,  # of a feature\n):")
    assert counts(study()) == (12, 0, 0, 0)

    edit(tmp_path / "my_layers.py", "ReLU", "Tanh")
    mended = study()
    assert (counts(mended), mended.tally.changed) == ((4, 0, 8, 0), ["my_idea.py"])
    assert {method for method, _, _ in trained} == {"frozen_prompt", "my_ra"}
    assert (len(mended.trials), len([*(tmp_path / "out/trials").iterdir()])) == (6, 10)
    marks = {run.run_id: "true" for run in first.trials} | {run.run_id: "false" for run in mended.trials}
    assert {id: MlflowClient(tracking_uri).get_run(id).data.tags["pretune.superseded"] for id in marks} == marks

    assert counts(study(seeds=[1, 2, 3])) == (12, 0, 0, 6)
    assert {seed for _, _, seed in trained} == {3}

    assert counts(study(seeds=[1, 2, 3], data="cab")) == (18, 0, 0, 9)
    assert {data for _, data, _ in trained} == {"c"}

    renamed = {"TCP-free": {"method": "pre"}} | {name.upper(): row for name, row in ROWS.items()}
    assert counts(study(seeds=[1], data="cab", rows=renamed)) == (9, 0, 0, 3)
    assert counts(study(seeds=[1], data="b", rows=renamed, shots=[1, 2])) == (4, 0, 0, 4)

    assert counts(study(seeds=[1, 2, 3], data="cab")) == (27, 0, 0, 0)
    study("at_once", seeds=[1, 2, 3], data="cab")
    assert scores(tmp_path / "out") == scores(tmp_path / "at_once")


def test_a_grid_takes_a_method_of_ones_own_and_grows_and_is_mended_too(study, tmp_path):
    grid = {"rows": None, "sampler": "grid", "parameters": {"method": ["coop", "my_ra"], "epochs": 2}}
    assert counts(study(data="a", **grid)) == (0, 0, 0, 4)
    edit(tmp_path / "my_idea.py", "my_adapter", "my_renamed")
    assert counts(study(data="a", **grid)) == (2, 0, 2, 0)
    grown = study(**grid, seeds=[1, 2, 3])
    assert counts(grown) == (4, 0, 0, 8)
    assert [(each.runs, [*each.datasets]) for each in grown.table if each.kind == "trial"] == [(3, ["a", "b"])] * 2
    assert [name for name, _ in scores(tmp_path / "out")] == ["Zero-shot", "CoOp", "my_ra"]


def test_a_sampled_search_redoes_the_very_trials_that_used_the_mended_code(study, tmp_path):
    parameters = {"method": "coop", "epochs": 2, "my_adapter": [True, False], "lr": [0.002, 0.02]}
    sampled = {"rows": None, "seeds": None, "trials": 3, "data": "a", "parameters": parameters}
    before = study(**sampled).trials
    edit(tmp_path / "my_layers.py", "ReLU", "Tanh")
    after = study(**sampled)
    assert after.tally.redone == sum(run.params["my_adapter"] for run in before) > 0
    assert sorted(str(run.params) for run in after.trials) == sorted(str(run.params) for run in before)
    with pytest.raises(InputError, match=r"data: was a, is now a, b\. Only rows and a grid"):
        pretune.run_search(study.write(**sampled | {"data": "ab"}), out=tmp_path / "out")


def test_a_row_has_its_own_values_on_a_data_set_and_any_cell_is_exported_and_repeats(study, sets, cli, tmp_path):
    result = study()
    [coop] = [run for run in result.trials if (run.row, run.seed) == ("CoOp", 2)]
    assert [each.params["epochs"] for each in coop.datasets.values()] == [2, 3]
    for row, data in (("CoOp", "a"), ("CoOp", "b"), ("ours", "b")):
        exported = json.loads(cli("export", "out", "--row", row, "--data", data, "--seed", 2, "--json").stdout)
        again = pretune.run_training(exported["config"], out=tmp_path / "again")
        assert (again.seed, vars(again.test)) == (2, exported["test"])
    image = next((sets / "b").rglob("*.png"))
    onnx = json.loads(cli("export", "out", "--row", "Adapter alone", "--data", "b", "--onnx", "--json").stdout)
    assert onnx["onnx_check"]["largest_difference"] < 1e-3
    assert "came from the plugin my_idea.py" in cli("predict", onnx["prompt"], image, status=2).stderr
    assert (tmp_path / "out/cells/ours-b-shots2-seed2/plugins/my_idea-modules/my_layers.py").exists()


def test_equal_runs_are_taken_from_other_folders_and_no_others(study, trained, tmp_path, monkeypatch):
    first = study()
    ablation = {"rows": {"Baseline": ROWS["CoOp"], "Slower": {"method": "coop", "lr": 0.001}}, "plugins": None}
    result = study("ablation", **ablation, data="bc", reuse=["out"])
    assert counts(result) == (0, 2, 0, 6)
    taken, [original] = result.trials[0], [run for run in first.trials if (run.row, run.seed) == ("CoOp", 1)]
    assert taken.datasets["b"].test == original.datasets["b"].test
    assert re.fullmatch(rf"out \(\w+\): trial {original.number}", *taken.provenance.taken_from)

    only = {"rows": {"Ours": ROWS["Ours"]}, "seeds": [1], "data": "a", "reuse": ["out"]}
    assert counts(study("same", **only)) == (0, 1, 0, 0)
    others = [{"resize": "pad"}, {"augment": "none"}, {"val_shots": 1}, {"seeds": [5]}, {"precision": "bfloat16"}]
    for at, other in enumerate([*others, {"class_names": {tiny.TEN_CLASSES[0]: "thing"}}]):
        assert counts(study(f"other{at}", **only | other)) == (0, 0, 0, 1), other
    with monkeypatch.context() as patch:
        patch.setattr("pretune.decision.reuse.__version__", "9")
        assert counts(study("later", **only)) == (0, 0, 0, 1)
    edit(tmp_path / "my_layers.py", "ReLU", "Tanh")
    assert counts(study("mended", **only)) == (0, 0, 0, 1)
    edit(tmp_path / "my_layers.py", "Tanh", "ReLU")
    for prompt in (tmp_path / "out/trials").rglob("prompt.safetensors"):
        prompt.write_bytes(prompt.read_bytes()[:-9] + b"123456789")
    assert counts(study("damaged", **only)) == (0, 0, 0, 1)


def test_rows_that_are_searches_get_one_budget_and_are_searched_only_once(study, trained, tmp_path, tracking_uri):
    rows = {
        "Together": {"method": "coop", "lr": RATES, "data": {"b": {"epochs": 4}}},
        "Each": {"method": "my_ra", "lr": RATES, "search": "each"},
    }
    searched = {"rows": rows, "trials": 3, "concurrency": 1, "protocol": "paper", "select_on": "base_folds"}
    result = study(**searched)
    assert counts(result) == (0, 0, 0, 2 * 2 * 3 + 2 * 2 * 2)
    search = Search.open(tmp_path / "out")
    for row, only in (("Together", None), ("Each", "a"), ("Each", "b")):
        candidates = [run for run in search.runs if (run.role, run.row, run.only) == ("candidate", row, only)]
        assert (len(candidates), candidates[0].params["lr"], candidates[0].result.test.h) == (3, 0.002, None)
        best = max((run for run in candidates if run.state == "complete"), key=lambda run: run.result.objective)
        cells = [run for run in search.runs if (run.role, run.row) == ("trial", row)]
        assert [run.params_on(only or "b") for run in cells] == [best.params_on(only or "b")] * 2

    assert counts(study(**searched, seeds=[1, 2, 3])) == (20, 0, 0, 4)
    assert counts(study("taken", **searched, reuse=["out"])) == (0, 20, 0, 0)
    each = searched | {"rows": {"Each": rows["Each"]}}
    assert counts(study(**each, data="abc")) == (10, 0, 0, 5)
    assert {data for _, data, _ in trained} == {"c"}
    edit(tmp_path / "my_layers.py", "ReLU", "Tanh")
    assert counts(study(**searched)) == (10, 0, 10, 0)
    fewer = pretune.run_search(study.write(**searched | {"trials": 2}), out=tmp_path / "out", tracking_uri=tracking_uri)
    assert len(fewer.candidates) == 3 * 2


def test_a_sent_folder_names_no_place_of_ours_and_one_command_repeats_it(study, sets, cli, tmp_path, monkeypatch):
    data = shutil.copytree(sets, tmp_path / "data")
    file = study.write()
    edit(file, str(sets), str(data))
    cli("search", "--space", file, "--out", "out")
    cli("report", "out")
    kept = [path for path in (tmp_path / "out").rglob("*") if path.is_file() and "mlflow" not in str(path)]
    assert [path.name for path in kept if str(tmp_path).encode() in path.read_bytes()] == []

    (tmp_path / "far/away").mkdir(parents=True)
    sent = (tmp_path / "out").rename(tmp_path / "far/away/sent")
    assert Search.open(sent).settings.sources == [str(data / "a"), str(data / "b")]

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
    monkeypatch.setenv("PRETUNE_DATA", str(data.rename(tmp_path / "theirs")))
    for name in ("my_idea.py", "my_layers.py", "study.yaml"):
        (tmp_path / name).unlink()
    assert "0 kept, 0 redone, 12 new" in cli("search", "--space", sent, "--out", "again").stderr
    assert scores(tmp_path / "again") == scores(sent)


def test_an_interrupted_run_goes_on_with_the_data_set_that_it_lacked(study, tmp_path, monkeypatch, tracking_uri):
    one = {"rows": {"CoOp": {"method": "coop", "epochs": 4}}, "seeds": [1], "parameters": {}}
    study(data="a", **one)
    monkeypatch.setattr(workers.Runner, "_is_checkpoint_due", True)
    real = workers.WorkerLease.hear

    def interrupting(lease, news):
        real(lease, news)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(workers.WorkerLease, "hear", interrupting)
        with pytest.raises(KeyboardInterrupt):
            pretune.run_search(study.write(data="ab", **one), out=tmp_path / "out", tracking_uri=tracking_uri)
    assert [(run.taken, run.epochs) for run in Search.open(tmp_path / "out").runs] == [(["a"], 1)]
    assert counts(study(data="ab", **one)) == (1, 0, 0, 1)
    study("at_once", data="ab", **one)
    assert scores(tmp_path / "out") == scores(tmp_path / "at_once")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": [{"method": "coop"}]}, "without a dash"),
        ({"rows": {"A": {"metod": "coop"}}}, "A: metod is no parameter. Did you mean 'method'"),
        ({"rows": {"A": {"shots": 4}}}, "Move it to the top"),
        ({"rows": {"A": {"method": "coop", "my_ratio": 1}}}, "A: my_ratio: it can never apply"),
        ({"rows": {"A": {"data": {"aa": {"lr": 1}}}}}, "there is no data set aa"),
        ({"rows": {"A": {"data": {"a": {"lr": [1, 2]}}}}}, "give one value"),
        ({"rows": {"A": {"lr": RATES}}, "select_on": "none"}, "chooses nothing"),
        ({"rows": {"A": {"method": "frozen_prompt"}}}, "none of those has weights"),
        ({"parameters": {"tip_sharpness": 2}}, "applies to no row"),
        ({"published": {"Coop": {"a": [1, 2, 3]}}}, "neither a row's name"),
        ({"reuse": ["nowhere"]}, "there is no folder"),
    ],
)
def test_a_mistake_in_the_rows_is_named(study, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pretune.run_search(study.write(**changes), out=tmp_path / "out")


def test_rows_that_are_equal_on_a_data_set_train_there_once_and_a_mend_spares_it(study, trained, tmp_path):
    rows = {"A": {"method": "coop"}, "B": {"method": "coop", "data": {"b": {"my_adapter": True}}}}
    assert counts(study(rows=rows, seeds=[1])) == (1, 0, 0, 3)
    edit(tmp_path / "my_layers.py", "ReLU", "Tanh")
    assert (counts(study(rows=rows, seeds=[1])), trained) == ((3, 0, 1, 0), [("coop", "b", 1)])


def test_a_swapped_data_set_gets_its_own_name_and_values_also_in_a_repeat(study, sets, cli, tmp_path):
    one = {"rows": {"A": {"method": "coop"}}, "seeds": [1]}
    study(**one)
    assert counts(study(**one, data="bc")) == (1, 0, 0, 1)
    assert [*scores(tmp_path / "out")["A", 2]] == ["b", "c", "average"]
    study("alone", **one, data="a")
    refusal = cli("search", "--space", "alone", "--out", "again", "--data", sets / "c", status=2).stderr
    assert "are not those that a had" in " ".join(refusal.split())


def test_a_rows_search_ends_as_a_fresh_one_would_after_a_mend_a_renaming_and_a_larger_budget(study, tmp_path):
    rows = {"A": {"method": "coop", "lr": RATES, "my_adapter": [True, False]}}
    searched = {"rows": rows, "seed": 3, "concurrency": 1, "data": "a", "seeds": [1], "trials": 7}
    study(**searched | {"trials": 5})
    edit(tmp_path / "my_layers.py", "ReLU", "Tanh")
    mended, fresh = study(**searched), study("fresh", **searched)
    assert [(run.params, run.val) for run in mended.candidates] == [(run.params, run.val) for run in fresh.candidates]
    (tmp_path / "my_idea.py").rename(tmp_path / "renamed.py")
    assert counts(study(**searched, plugins=["renamed.py"])) == (8, 0, 0, 0)


def test_a_grid_grows_in_its_default_folder_and_its_table_has_only_todays_values(
    study, tracking_uri, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    grid = {"rows": None, "sampler": "grid", "parameters": {"method": "coop", "epochs": 2, "lr": [0.01, 0.02]}}
    first = pretune.run_search(study.write(**grid, data="a", seeds=[1]), tracking_uri=tracking_uri)
    second = pretune.run_search(study.write(**grid, seeds=[1, 2]), tracking_uri=tracking_uri)
    assert (second.out, counts(second)) == (first.out, (2, 0, 0, 6))
    pretune.run_search(overrides={"lr": [0.02, 0.03]}, out=first.out, tracking_uri=tracking_uri)
    assert [name for name, _ in scores(tmp_path / first.out)] == ["Zero-shot", "CoOp, lr=0.02", "CoOp, lr=0.03"]
