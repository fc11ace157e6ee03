"""A stored search as data frames and as an Optuna study."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from matplotlib import pyplot
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

import pretune
from pretune.decision.search import Search

STORED = Path(__file__).parents[1] / "stored"
SEARCHES = sorted(file.parent.name for file in STORED.glob("*/search.json"))


@pytest.mark.parametrize("name", SEARCHES)
def test_every_stored_search_loads_with_all_its_runs(name):
    search, stored = pretune.load_search(STORED / name), Search.open(STORED / name)
    runs, curves, study = search.to_dataframe(), search.curves(), search.to_optuna()
    assert [*zip(runs.role, runs.number, runs.seed, strict=True)] == [
        (run.role, run.number, run.seed) for run in stored.runs
    ]
    assert runs.columns.is_unique
    assert len(curves) == sum(len(run.curve) for run in stored.runs)
    assert (study.best_trial.number, search.verdict, search.finished) == (stored.best.number, stored.verdict, True)
    winner = runs.set_index(["role", "number"]).loc[search.winner.role, search.winner.number]
    assert (winner.objective, winner.test_base) == (search.winner.objective, search.winner.test.base)


def test_the_frames_have_parameters_scores_and_times():
    search = pretune.load_search(STORED / "search-v1")
    trial = search.to_dataframe().set_index("name").loc["trial 4"]
    assert (trial.state, trial.epochs, trial.params_epochs, trial.shots, trial.draw) == ("pruned", 2, 6, 16, 1)
    assert trial.started < trial.ended
    curve = search.curves().query("name == 'trial 4'")
    assert ([*curve.epoch], curve.val_h.iloc[-1]) == ([1, 2], trial.val_h)
    grid = pretune.load_search(STORED / "grid-v1").to_dataframe()
    assert [*(grid.test_balanced_colours + grid.test_balanced_ten) / 2] == pytest.approx(
        [*grid.test_balanced], abs=0.01
    )


def test_a_search_that_has_only_begun_loads(tmp_path):
    folder = shutil.copytree(STORED / "search-v1", tmp_path / "s", ignore=shutil.ignore_patterns("trials", "baselines"))
    search, whole = pretune.load_search(folder), pretune.load_search(STORED / "search-v1")
    assert (search.winner, search.verdict, search.finished, search.to_optuna().trials) == (None, None, False, [])
    assert (
        search.to_dataframe()
        .dtypes[:"error"]
        .drop(["started", "ended"])
        .equals(whole.to_dataframe().dtypes[:"error"].drop(["started", "ended"]))
    )
    assert search.curves().empty
    with pytest.raises(pretune.InputError, match="holds no search"):
        pretune.load_search(tmp_path)


@pytest.fixture
def edited(tmp_path):
    """A search whose range has moved away from all its trials, with one trial deleted, one running and one failed."""
    folder = shutil.copytree(STORED / "search-v1", tmp_path / "edited")
    manifest, before = json.loads((folder / "search.json").read_text()), Search.open(folder).manifest.parameters
    edit = {"lr": {"low": 0.5, "high": 2.0, "log": True}, "encoder": "mlp", "epochs": 9, "label_smoothing": [0.1, 0.2]}
    manifest["identity"] |= edit
    manifest["spaces"] = [{"parameters": before, "began": 0}, {"parameters": before | edit, "began": 1}]
    (folder / "search.json").write_text(json.dumps(manifest))
    shutil.copytree(folder / "trials/0005", folder / "trials/0007")
    for number, state in ((5, "running"), (7, "failed")):
        file = folder / f"trials/{number:04}/record.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"number": number, "state": state, "outcome": None}))
    return folder


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_the_study_spans_every_version_of_the_space_and_suits_optunas_tools(edited):
    study = pretune.load_search(edited).to_optuna()
    states = [TrialState.PRUNED, TrialState.RUNNING, TrialState.FAIL, TrialState.FAIL]
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 4 + states
    best = study.best_trial
    assert best.distributions["lr"] == FloatDistribution(0.001, 2.0, log=True)
    assert best.distributions["epochs"].choices == (6, 9)
    assert (best.number, best.params["label_smoothing"], best.intermediate_values[6]) == (3, 0, best.value)
    assert {"lr", "encoder"} <= optuna.importance.get_param_importances(study).keys()
    plots = optuna.visualization.matplotlib
    try:
        assert plots.plot_intermediate_values(study).lines
        assert plots.plot_slice(study, ["lr"]).collections
    finally:
        pyplot.close("all")


def test_the_pages_example_runs_without_torch_ray_or_mlflow(tmp_path):
    *_, example = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/results.md").read_text())
    shutil.copytree(STORED / "search-v1", tmp_path / "runs/pre")
    check = "import sys; search.winner, search.verdict; print({'torch', 'ray', 'mlflow'} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", example + check], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stderr, done.stdout.splitlines()[-1]) == ("", "set()")
    assert "trial 3" in done.stdout
