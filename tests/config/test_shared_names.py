"""A plugin's parameter that has the name of a setting, because a later release added that setting."""

import json
import re
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from watching import Spy

import pretune
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.driver import export
from pretune.parts.core.bytecode import text_digest
from pretune.report.page.verdict import settings_section
from pretune.search import driver
from pretune.search.resolving import resolve
from pretune.search.selecting import check_data

STORED = Path(__file__).parents[1] / "stored"
PLUGIN = """import pretune
from torch import nn
own = {"layout": ["auto", "wide"], "objective": 1, "columns": 2, "device": "{}", "descriptions": False}
pretune.register_encoder("mine", lambda width, **own: nn.Linear(width, width), own)
"""


@pytest.fixture
def space(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "space.yaml").write_text(
        "plugins: [mine.py]\nobjective: new\nparameters: {encoder: mine, objective: [1, 2], layout: wide, columns: 3}"
    )
    return tmp_path / "space.yaml"


def test_a_plain_name_is_the_parameter_and_the_setting_can_be_given_beside_it(space, cli):
    given = {"layout": "auto", "settings.layout": "classes", "parameters.device": "{a}", "columns.label": "kind"}
    definition = load_definition(
        space, given | {"descriptions": True, "enqueue": [{"objective": 2}], "equal_budget": "objective"}
    )
    settings = definition.settings
    assert definition.space.fixed == {
        "encoder": "mine",
        "layout": "auto",
        "columns": 3,
        "device": "{a}",
        "descriptions": True,
    }
    assert (settings.layout, settings.objective, settings.label_column) == ("classes", "new", "kind")
    assert (settings.device, settings.descriptions, settings.enqueue) == ("auto", None, [{"objective": 2}])
    assert "layout is taken as your own parameter. For the setting, write settings.layout." in definition.notes
    assert load_definition(space, {"encoder": "mlp"}).settings.objective == "new", "only the idle parameter is dropped"
    with pytest.raises(InputError, match=r"layout: auto is outside the space"):
        load_definition(space, {"enqueue": [{"layout": "auto"}]})

    checked = json.loads(cli("check", "--space", space, "--device", "cpu", "--set", "device=x", "--json").stdout)
    assert (checked["device"], checked["parameters"]["device"]) == ("cpu", "x")
    explained = json.loads(cli("check", "objective", "--space", space, "--json").stdout)
    assert [(each["kind"], each["in_search"], each["flags"].split()[-1]) for each in explained] == [
        ("setting", "new", "settings.objective=base"),
        ("parameter", "searched over [1, 2]", "parameters.objective=1"),
    ]


def test_both_are_stored_logged_reported_and_exported(space, clip_name, images, tracking_uri, in_process, tmp_path):
    small = {"data": images, "backbone": clip_name, "epochs": 2, "views": 1, "trials": 1}
    result = driver.search(load_definition(space, small), tmp_path / "out", tracking_uri, Spy())
    search = Search.open(tmp_path / "out")
    assert (search.settings.objective, search.space.searched["objective"].values) == ("new", (1, 2))
    client = MlflowClient(tracking_uri)
    logged = client.get_run(result.run_id).data.params
    assert (logged["settings.objective"], logged["objective"]) == ("new", "[1, 2]")
    rows = settings_section(search).blocks[0].sheet.rows
    assert [row for row in rows if "layout" in row[0]] == [
        ["settings.layout", "auto", "setting"],
        ["layout", "wide", "fixed"],
    ]
    with pytest.raises(InputError, match='objective: was "new", is now "h"'):
        driver.search(
            load_definition(space, small | {"settings.objective": "h"}), tmp_path / "out", tracking_uri, Spy()
        )

    run = pretune.run_training(export(tmp_path / "out", Spy()).config, out=tmp_path / "run", tracking_uri=tracking_uri)
    assert run.params == result.best.params
    logged = client.get_run(run.run_id).data.params
    assert (logged["settings.layout"], logged["layout"]) == ("auto", "wide")


def test_a_search_from_before_the_settings_opens_and_extends(images, tracking_uri, in_process, tmp_path):
    out = shutil.copytree(STORED / "plugin-v1", tmp_path / "out")
    for file in [*out.rglob("*.json"), out / "my_encoder.py", out / "space.yaml"]:
        file.write_text(re.sub(r"\bgain\b", "objective", re.sub(r"\bhidden\b", "layout", file.read_text())))
    given = {"data": images, "backbone": f"local-dir:{STORED}/export-v1/model/data/backbone", "trials": 4}
    definition, _ = resolve(out / "space.yaml", given, out)
    manifest = json.loads((out / "search.json").read_text())
    manifest["identity"]["plugins"] = {"my_encoder.py": text_digest((out / "my_encoder.py").read_bytes())}
    manifest["data_fingerprint"] = manifest["draws"]["16/1"] = check_data(definition, Spy()).selection.fingerprint()
    (out / "search.json").write_text(json.dumps(manifest))

    before = Search.open(out)
    driver.search(definition, out, tracking_uri, spy := Spy())
    assert spy.started == ["trial 3"]
    for search in (before, Search.open(out)):
        assert (search.settings.layout, search.settings.objective) == ("auto", "h")
        assert ([*search.space.searched], len(search.manifest.spaces)) == (["layout", "objective"], 1)
