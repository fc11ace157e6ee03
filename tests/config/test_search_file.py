import re
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import pretune
from pretune.config.layers import shipped_files
from pretune.config.request import load_definition
from pretune.config.settings import SETTINGS
from pretune.config.space import Choice, Range
from pretune.errors import InputError
from pretune.parts.core.registry import BUILT_IN

CLEAN = """\
trials: 10
asha: false
parameters:
  init: une photo d'été
  shared: [true, false]
  lr: {low: 0.001, high: 0.2, log: true}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        file = tmp_path / "space.yaml"
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return load_definition(file, overrides)

    return load


@pytest.mark.parametrize("file", shipped_files())
def test_every_shipped_file_is_valid_and_resolves_to_a_file_that_means_the_same(file, load):
    definition = load_definition(file, {})
    again = load(yaml.safe_dump(definition.as_document()))
    assert (again.settings, again.space) == (definition.settings, definition.space)


def test_eurosat_extends_encoders():
    encoders, eurosat = load_definition("pre", {}), load_definition("eurosat", {})
    searched = {"encoder", "bottleneck", "context_length", "shared", "residual", "lr"}
    assert set(encoders.space.searched) == set(eurosat.space.searched) == searched
    assert (eurosat.settings.data, eurosat.settings.backbone) == ("eurosat", "ViT-B-16:openai")
    assert eurosat.space.fixed == {"method": "pre", "epochs": 50}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("0.001", "1e-3").replace("0.2", "2E-1").replace(": 10", ": 010").encode(),
        CLEAN.replace("true", "True").replace("false", "FALSE").encode(),
        CLEAN.replace("true", "yes").replace("false", "no").encode(),
        CLEAN.replace("0.001", "'0.001'").replace(": 10", ": 10.0").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_files_as_people_type_and_save_them(load, content):
    definition = load(content)
    assert (definition.settings.trials, definition.settings.asha, definition.space.fixed) == (
        10,
        False,
        {"init": "une photo d'été"},
    )
    assert definition.space.searched == {"shared": Choice((True, False)), "lr": Range(0.001, 0.2, log=True)}


def test_words_that_yaml_would_read_as_something_else_stay_words(load):
    assert load("parameters: {init: [no, 1.0, 2020-01-01]}").space.searched["init"].values == (
        "no",
        "1.0",
        "2020-01-01",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trails: 3", "space.yaml:1: trails: unknown key. Did you mean 'trials'?"),
        ("parameters: {encodr: mlp}", "encodr: unknown parameter. Did you mean 'encoder'?"),
        ("parameters: {encoder: [mlp, bilsmt]}", "encoder: 'bilsmt' is not known. Did you mean 'bilstm'?"),
        ("asha: {first_rang: 0.5}", "Did you mean 'asha.first_rung'?"),
        ("seed: 1\nseed: 2", "space.yaml:2: seed: duplicate of line 1"),
        ("parameters:\n  lr: 1\n  lr: 2", "space.yaml:3: lr: duplicate of line 2"),
        ("parameters: {encoder: []}", "encoder: the list is empty"),
        ("parameters: {lr: {low: 1, high: 0.1}}", "lr: low (1) is above high (0.1)"),
        ("parameters: {lr: {low: 1}}", "lr: a range needs both ends"),
        ("parameters: {lr: {low: 1, hihg: 2}}", "Did you mean 'high'?"),
        ("parameters: {weight_decay: {low: 0, high: 1, log: true}}", "a log range must start above 0"),
        ("parameters: {encoder: {low: 1, high: 2}}", "encoder: got a map"),
        ("parameters: {lr: .nan}", "lr: got '.nan'"),
        ("parameters: {lr: inf}", "lr: got 'inf'"),
        ("parameters: {lr: 0}", "must be a number above 0"),
        ("parameters:\n  lr: 0,002", "decimals with a point"),
        ("parameters:\n  lr:", "lr: the value is missing"),
        ("parameters: {epochs: 2.5}", "epochs: got '2.5'"),
        ("parameters: {epochs: true}", "epochs: got 'true'"),
        ("parameters: {bottleneck: [8, 16]}", "bottleneck: it can never apply, since it needs encoder: mlp"),
        ("parameters: {dropout: 0.1, layers: 1}", "dropout: it can never apply"),
        ("parameters: {method: zeroshot, lr: 0.1}", "lr: it can never apply"),
        ("parameters: {template: ['a {}', 'the {}']}", "template: it can never apply"),
        ("parameters: {method: zeroshot, template: a photo}", "with {} once"),
        ("parameters:\n  template: {} texture.", "Quote text that holds {}"),
        ("lr: 0.1", "Indent it under 'parameters:'"),
        ("parameters: {shots: [1, 2]}", "shots: a setting cannot be searched"),
        ("shots: [1, 2]", "shots: a list needs sampler: grid"),
        ("backbone: ViT-B-16", "must be ARCH:TAG"),
        ("backbone: local-dir:nowhere", "there is no folder"),
        ("data: nowhere", "neither a folder, a file nor the name of a data set"),
        ("resources: {gpu: 2}", "one GPU at most"),
        ("extends: space.yaml", "a cycle, space.yaml -> space.yaml"),
        ("extends: encoder", "Did you mean 'encoders'?"),
        ("# nothing", "is empty"),
        ("asha.reduction: 3", "write this as a map, 'asha: {reduction: ...}'"),
        ("resources: {gpu: 0.00001}", "a share from 0.01 to 1"),
        ("data: ~nobody-by-this-name/images", "neither a folder, a file nor the name"),
        ("parameters: {lr: {low: a, high: b}}", "Also: got 'b'"),
        ("- 1", "must be a map of settings"),
        ("a: &a [*a]", "Remove the aliases"),
        ("a: " + "[" * 5000, "20 levels"),
        ("seed: 1\n---\nseed: 2", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "seed: got a list"),
        (b"data: caf\xe9", "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_faults_are_refused_with_their_key_and_remedy(load, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(content)


def test_all_problems_come_at_once_and_none_is_invented(load):
    with pytest.raises(InputError) as caught:
        load("trails: 3\nseed: 1\nseed: 2\nparameters: {encoder: mpl, bottleneck: 8, lr: [], regularizer_weight: 1}")
    keys = re.findall(r"yaml:\d+: (\w+):", str(caught.value))
    assert sorted(keys) == ["encoder", "lr", "regularizer_weight", "seed", "trails"]


def test_an_alias_bomb_is_refused_and_an_ordinary_alias_works(load):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(InputError, match="more than 100,000 values"):
        load("\n".join(["a0: &a0 [x]", *levels]))
    assert load("parameters: {shared: &both [yes, no], residual: *both}").space.searched["residual"].values == (
        True,
        False,
    )


def test_extends_merges_maps_replaces_values_and_finds_paths_beside_the_file(load, images_copy, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: pre\ndata: copy\nasha: {reduction: 3}")
    definition = load("extends: base.yaml\nasha: {first_rung: 0.5}\nparameters: {encoder: bilstm, lr: null}")
    assert (definition.settings.data, definition.settings.reduction, definition.settings.first_rung) == (
        str(images_copy),
        3,
        0.5,
    )
    assert set(definition.space.searched) == {"context_length", "shared", "residual"}
    assert definition.notes == ["bottleneck is dropped: it needs encoder: mlp."]


def test_the_keys_of_a_map_can_be_set_alone_and_reset_together(load):
    settings = load("asha: false\nresources: {cpu: 3}", **{"asha.reduction": 3, "resources": "null"}).settings
    assert (settings.asha, settings.reduction, settings.cpu) == (True, 3, None)


def test_a_folder_hides_a_data_sets_name_only_if_it_holds_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").mkdir()
    assert load_definition("pre", {}).settings.data == "digits"
    (tmp_path / "digits/split.json").touch()
    assert load_definition("pre", {}).settings.data == str(tmp_path / "digits")


def test_a_longer_cycle_is_refused(load, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: ./space.yaml")
    with pytest.raises(InputError, match=re.escape("space.yaml -> other.yaml -> space.yaml")):
        load("extends: other.yaml")


def test_overrides_fix_search_and_drop():
    overrides = {"encoder": "none", "lr": "[1e-3, 0.01]", "asha": "no", "template": "{} texture: close", "shots": "all"}
    definition = load_definition("pre", overrides | {"resources.cpu": 1, "time_limit": "2h"})
    assert definition.space.searched == {"context_length": Choice((4, 8, 16)), "lr": Choice((0.001, 0.01))}
    assert definition.space.fixed["template"] == "{} texture: close"
    assert [note.split()[0] for note in definition.notes] == ["shared", "residual", "bottleneck"]
    assert (
        definition.settings.asha,
        definition.settings.shots,
        definition.settings.cpu,
        definition.settings.time_limit,
    ) == (
        False,
        "all",
        1,
        7200,
    )


def test_an_override_that_can_never_apply_is_refused_unless_the_method_made_it_idle():
    with pytest.raises(InputError, match="command line: bottleneck: it can never apply"):
        load_definition(None, {"bottleneck": 8})
    assert load_definition(None, {"method": "zeroshot", "epochs": 3}).space.fixed == {"method": "zeroshot"}


def test_train_refuses_a_space():
    with pytest.raises(InputError, match="--set lr=VALUE"):
        load_definition("pre", {}, searching=False)


def test_the_default_folder_follows_what_shapes_the_results():
    def folder(**overrides):
        return load_definition("pre", overrides).default_folder()

    assert folder() == folder(trials=99, concurrency=3)
    assert len({folder(), folder(seed=2), folder(lr=0.1), folder(backbone="RN50:openai"), folder(data="dtd")}) == 5


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["low", "high", "log", "x"]), inner),
    max_leaves=5,
)


@given(
    st.dictionaries(st.sampled_from([*SETTINGS, *BUILT_IN.parameters, "resources", "parameters"]), JUNK, max_size=12)
)
def test_any_value_is_accepted_or_refused_by_its_key(overrides):
    try:
        load_definition("pre", overrides)
    except InputError as error:
        problems = str(error).split("\n  - ")[1:]
        assert all(any(key.removesuffix("s") in problem for key in overrides) for problem in problems)


def test_paths_with_backslashes_work_or_have_their_cause_named(tmp_path):
    (tmp_path / "sets/train").mkdir(parents=True)
    (tmp_path / "sets/base.yaml").write_text("trials: 3")
    file = tmp_path / "space.yaml"
    file.write_text("extends: .\\sets\\base.yaml\ndata: sets\\train\nbackbone: 'local-dir:.\\sets'")
    settings = load_definition(file, {}).settings
    assert (settings.trials, settings.data) == (3, f"{tmp_path}/sets/train")
    assert settings.backbone == f"local-dir:{tmp_path}/sets"
    for quoted in ('"sets\\train"', '"C:\\Users\\me"'):
        file.write_text(f"data: {quoted}")
        with pytest.raises(InputError, match="double quotes a backslash starts an escape"):
            load_definition(file, {})


@pytest.mark.parametrize(("typed", "said"), [("3", True), ("[3]", False), ("[1, 2, 3]", False)])
def test_a_bare_number_of_seeds_is_said_to_be_one_seed(load, typed, said):
    for definition in (load(f"sampler: grid\nseeds: {typed}"), load("sampler: grid", seeds=typed)):
        assert 3 in definition.settings.seeds
        assert any("one seed, the one numbered 3" in note for note in definition.notes) == said


def test_what_a_single_epoch_makes_idle_is_not_searched(load):
    text = "parameters: {epochs: 1, lr: [0.1, 0.2], average: [true, false]}"
    definition = load(text)
    assert (definition.space.searched, definition.space.count(9)) == ({}, 1)
    assert [note.split(":")[0] for note in definition.notes] == ["With epochs", "lr is dropped", "average is dropped"]
    assert sorted(params.get("lr", 0) for params in load(text, epochs=[1, 2], average=False).space.cells()) == [
        0,
        0.1,
        0.2,
    ]


def test_the_keys_that_pretune_no_longer_has_are_ignored_with_a_note():
    definition = load_definition(None, {"cuda_graphs": True, "resources": {"pack": True, "cpu": 1}})
    assert definition.settings == load_definition(None, {"resources.cpu": 1}).settings
    assert [note.split()[0] for note in definition.notes] == ["cuda_graphs", "resources.pack"]


def test_python_programs_are_warned_of_what_does_not_mean_what_it_seems_to(tmp_path):
    with (
        pytest.warns(UserWarning, match="all of training is the warm-up"),
        pytest.raises(InputError, match="no class folder"),
    ):
        pretune.run_training(overrides={"epochs": 1, "data": tmp_path}, out=tmp_path / "out")
    grid = {"sampler": "grid", "seeds": 3, "data": tmp_path}
    with pytest.warns(UserWarning, match="is one seed"), pytest.raises(InputError, match="no class folder"):
        pretune.run_search("tables/init", overrides=grid, out=tmp_path / "out")
