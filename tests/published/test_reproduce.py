"""The published tables: their files, their figures, and running them."""

import json
import shutil
from statistics import fmean

import pytest
from mlflow import MlflowClient

import pretune
from pretune.cli.training import reproduce as command
from pretune.config.request import load_definition
from pretune.config.rows import AVERAGE, values_in
from pretune.data.benchmarks import benchmark_name
from pretune.errors import InputError
from pretune.kinds import spell
from pretune.observer import Observer
from pretune.published.reproduction import reproduce
from pretune.published.tables import TABLES, TableRequest
from pretune.results import harmonic_mean


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_every_published_row_is_one_cell_of_its_grid(table):
    definition = load_definition(table.file, {})
    settings = definition.settings
    assert (settings.protocol, settings.sampler, settings.seeds, settings.views) == ("paper", "grid", [1, 2, 3], "all")
    shots = {draw.shots for draw in settings.draws}
    cells = [{"method": "zeroshot"}, *({**cell, "shots": each} for cell in definition.space.cells() for each in shots)]
    for key, by_data in (settings.published or {}).items():
        assert sum(values_in(key).items() <= {k: spell(v) for k, v in cell.items()}.items() for cell in cells) == 1, key
        assert [*by_data] == table.data_with_figures
    assert set(table.data_with_figures) <= {AVERAGE, *settings.sources}


def test_the_figures_agree_with_each_other_but_for_the_papers_known_slips():
    odd = set()
    for table in TABLES.values():
        for row in (load_definition(table.file, {}).settings.published or {}).values():
            each = {data: figures for data, figures in row.items() if data != AVERAGE}
            odd |= {
                (data, h) for data, (base, new, h) in each.items() if base and abs(harmonic_mean(base, new) - h) > 0.06
            }
            if len(each) == 8 and abs(fmean(h for _, _, h in each.values()) - row[AVERAGE][2]) > 0.03:
                odd.add((AVERAGE, row[AVERAGE][2]))
    assert odd == {
        (AVERAGE, 74.47),
        ("fgvc_aircraft", 34.53),
        ("oxford_flowers", 81.64),
        ("stanford_cars", 68.85),
        ("stanford_cars", 72.86),
    }


def test_the_paper_space_is_the_encoder_space_under_the_protocol():
    paper, encoders = load_definition("paper", {}), load_definition("pre", {})
    assert paper.space.searched.keys() == encoders.space.searched.keys()
    assert (paper.settings.select_on, paper.settings.val_shots, paper.settings.confirm) == ("base_drift", 4, True)
    assert paper.settings.sources == load_definition("tables/main", {}).settings.sources


def test_data_is_known_by_a_benchmarks_name_or_folder():
    typed = ["eurosat", "/data/caltech-101", "/data/food-101/split_zhou_Food101.json", "/mine/Birds"]
    assert [*map(benchmark_name, typed)] == ["eurosat", "caltech101", "food101", "birds"]


@pytest.mark.parametrize(
    ("name", "overrides", "targets", "message"),
    [
        ("residuals", {}, None, "residual"),
        ("residual", {}, None, "caltech101"),
        ("residual", {"data": "digits"}, ["digits"], "--target is for"),
        ("domain-shift", {"data": "digits"}, None, "imagenetv2"),
        ("init", {"data": "digits", "sampler": "tpe", "seeds": None, "select_on": None}, None, "--space tables/init"),
    ],
)
def test_what_cannot_run_is_refused_before_any_training(name, overrides, targets, message):
    with pytest.raises(InputError, match=message):
        TableRequest.of(name, overrides, targets)


@pytest.mark.parametrize(
    ("table", "names", "compares"),
    [
        ("residual", ["eurosat"], True),
        ("residual", ["eurosat", "dtd"], True),
        ("residual", ["eurosat", "mine"], False),
        ("residual", ["average"], False),
        ("sharing", ["eurosat"], False),
        ("fusion", ["caltech101"], True),
    ],
)
def test_some_of_a_papers_data_sets_compare_where_it_gives_figures_for_each(table, names, compares, images, tmp_path):
    data = [str(shutil.copytree(images, tmp_path / name)) for name in names]
    assert TableRequest.of(table, {"data": data}, None).has_the_papers_figures == compares


def test_a_table_stands_beside_the_papers_figures_and_says_why_they_do_not_compare(
    in_process, without_onednn, clip_name, images, tracking_uri, tmp_path, capsys
):
    data = [str(shutil.copytree(images, tmp_path / name)) for name in ("eurosat", "mine")]
    changes = ["epochs=3", "views=1", "seeds=[1, 2]", "encoder=[bilstm, mlp]"]
    command("residual", data, clip_name, None, tmp_path / "out", changes, tracking_uri=tracking_uri, as_json=True)
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    rows = {(row["name"], row["data"]): row for row in result["rows"]}
    assert (len(rows), result["comparable"]) == (5 * 3, False)
    published = rows["encoder=mlp residual=false", "eurosat"]["published"]
    assert published == {"base": 82.33, "new": 60.2, "h": 69.55, "all": None}
    assert {row["published"] is None for key, row in rows.items() if key[1] != "eurosat"} == {True}
    for words in ("NOT COMPARABLE", "split or backbone", "views=1", "epochs=3", "82.3", "data is"):
        assert words in printed.err

    same = {"data": images, "backbone": clip_name, "protocol": "paper", "epochs": 3, "views": 1, "encoder": "mlp"}
    alone = [pretune.run_training(overrides=same | {"seed": seed}, out=tmp_path / "one").test for seed in (1, 2)]
    row = rows["encoder=mlp residual=true", "mine"]
    assert row["h"] == pytest.approx(harmonic_mean(fmean(s.base for s in alone), fmean(s.new for s in alone)), abs=0.02)
    assert "PRE, encoder=mlp, residual=false (published)" in printed.err


def test_a_transfer_table_scores_each_prompt_on_its_own_backbone(
    in_process, without_onednn, clip_name, siglip_name, images, ten, tracking_uri, tmp_path
):
    overrides = {"data": images, "backbone": [clip_name, siglip_name], "seeds": [1], "method": "coop", "depth": 1}
    request = TableRequest.of("cross-dataset", overrides | {"shots": 2, "views": 1}, [str(ten)])
    rows = reproduce(request, tmp_path, tracking_uri, Observer())[0].rows
    found = [row.accuracy.mean for row in rows if row.data == "ten" and row.name != "zero-shot"]
    assert found == [pretune.load_prompt(run).evaluate(ten).accuracy for run in sorted((tmp_path / "trials").iterdir())]


def test_a_transfer_table_scores_every_prompt_on_every_target(
    in_process, without_onednn, deep_clip, images, ten, folders, tracking_uri, tmp_path
):
    overrides = {"data": images, "backbone": deep_clip.identity.name, "seeds": [1, 2], "method": "maple"}
    overrides |= {"shots": 4, "views": 1}
    request = TableRequest.of("cross-dataset", overrides, [str(ten), str(folders)])
    result, _ = reproduce(request, tmp_path / "out", tracking_uri, Observer())
    rows = {row.data: row for row in result.rows if row.name == "method=maple"}
    prompts = [pretune.load_prompt(folder) for folder in sorted((tmp_path / "out/trials").iterdir())]
    expected = [[prompt.evaluate(target).accuracy for prompt in prompts] for target in (ten, folders)]
    assert [*rows][1:] == ["ten", "folders", "average of the targets"]
    means = [*map(fmean, expected)]
    assert [row.accuracy.mean for row in rows.values()][1:] == pytest.approx([*means, fmean(means)], abs=0.01)

    client = MlflowClient(tracking_uri)
    query = f"tags.`mlflow.parentRunId` = '{result.run_id}' AND tags.`pretune.role` = 'trial'"
    runs = client.search_runs([client.get_run(result.run_id).info.experiment_id], query)
    assert sorted(run.data.metrics["target/ten"] for run in runs) == sorted(expected[0])
