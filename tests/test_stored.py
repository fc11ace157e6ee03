"""What earlier releases stored. The folders under `stored/` are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from pretune.errors import InputError
from pretune.prompts.saved import Prompt
from pretune.search.file.spec import load_spec
from pretune.search.folder import SearchFolder
from pretune.search.naming import label
from pretune.search.records import ranked
from pretune.search.stored import StoredSearch
from pretune.search.study import Study
from pretune.search.tracking.store import connect, folder_uri
from pretune.search.tracking.tracker import SearchTracker
from pretune.training.scores import Score


@pytest.fixture
def folder(tmp_path):
    return SearchFolder(shutil.copytree(Path(__file__).parent / "stored/search-v1", tmp_path / "moved"))


def test_a_version_1_folder_opens_whole_and_rebuilds_its_study_and_its_mlflow_runs(folder, clip):
    spec, records = load_spec("encoders", {"epochs": 6}), folder.records()
    folder.check_settings(spec.identity(), folder.manifest())
    assert [(label(record), record.state, record.epochs) for record in records] == [
        ("zero-shot", "complete", 0),
        ("zero-shot", "complete", 0),
        ("pre defaults", "complete", 6),
        ("trial 0", "complete", 6),
        ("trial 1", "pruned", 2),
        ("trial 2", "complete", 6),
        ("trial 3", "pruned", 4),
    ]
    best = ranked(records)[0]
    assert (best.number, best.outcome.val, best.outcome.test) == (
        2,
        Score(base=18.75, new=20.0, h=19.35),
        Score(base=23.0, new=20.0, h=21.4),
    )

    prompt = Prompt.load(folder.prompt_path(best))
    assert (prompt.params, prompt.classes["new"], prompt.resize) == (best.params, list("56789"), "backbone")
    assert prompt.backbone.fingerprint == folder.manifest().backbone_fingerprint
    assert prompt.tensors["context"].sum().item() == pytest.approx(2.3704, abs=1e-3)
    assert prompt.scorer(["cat", "dog"], clip.text, clip.image).shared_text.shape == (2, 24)

    assert Study(spec.space, spec.settings, records[3:]).optuna.best_trial.number == best.number
    store = connect(folder_uri(folder.path))
    tracker = SearchTracker(store, StoredSearch.open(folder.path))
    for record in records:
        tracker.log(record)
    tracker.close(StoredSearch.open(folder.path), "FINISHED")
    assert store.client.get_run(tracker.run_id_of(best)).data.metrics["val/h"] == best.outcome.val.h


def test_a_newer_or_damaged_record_is_refused(folder):
    file = folder.path / "trials/0000/record.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99, from a newer pretune"):
        folder.records()
    file.write_text("{")
    with pytest.raises(InputError, match="damaged"):
        folder.records()
