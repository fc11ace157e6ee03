"""What pretune says about itself: `--help`, `check KEY` and the reference page."""

import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from test_tuning import vit_b_16
from typer.main import get_group

import pretune
from pretune.cli import app, flags
from pretune.cli.keys import docstring, explain_key
from pretune.cli.reference import described, reference_pages
from pretune.config.request import load_definition
from pretune.config.settings import SETTINGS
from pretune.model.scorer import Model
from pretune.parts.core.arguments import Towers
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import ABOUT
from pretune.report import frames

VERBS = get_group(app).commands
STORED = Path(__file__).parents[1] / "stored"
PLUGIN = """
import pretune

pretune.register_encoder("gate", print, {"gate_width": 7})
"""


@pytest.fixture(scope="module")
def page():
    return "".join(reference_pages().values())


@pytest.mark.parametrize("verb", VERBS)
def test_every_flag_says_what_it_means_and_its_default(verb):
    for parameter in VERBS[verb].params:
        if not parameter.hidden:
            assert len((parameter.help or "").split()) >= 4, parameter.name
            assert parameter.required or parameter.default or "default" in parameter.help, parameter.name


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_shows_examples_that_its_command_line_accepts(cli, verb):
    examples = re.findall(r"^ {4}pretune (.+)$", cli(verb, "--help").stdout, re.MULTILINE)
    assert examples
    for example in examples:
        name, *arguments = shlex.split(example)
        assert name == verb
        given = VERBS[verb].make_context(verb, arguments).params
        overrides = flags.overrides(given.get("assignments"), method=given.get("method"))
        load_definition(given.get("space"), overrides, here=False)


@pytest.mark.parametrize("arguments", [["--help"], ["check", "lr", "--space", "pre"]])
def test_help_imports_nothing_heavy(fresh_cli, arguments):
    imports = fresh_cli(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr
    assert re.findall(r"\| +(typer|torch|ray|optuna|mlflow|pandas)$", imports, re.MULTILINE) == ["typer"]


def test_the_help_lists_the_keys_that_set_takes(cli):
    assert "bottleneck: a whole number from 1 to 4096 (needs encoder: mlp)" in cli("search", "--help").stdout
    for verb in ("search", "evaluate", "compare", "import"):
        assert re.search(r"(?s)columns\.label[,:].*layout|layout.*columns\.label[,:]", cli(verb, "--help").stdout)


def test_compare_takes_a_tables_columns(cli):
    done = cli("compare", "a", "b", "--data", "digits", "--set", "columns.label=", status=2)
    assert "columns.label: the value is missing" in done.stderr


def test_check_explains_a_parameter(cli):
    text = " ".join(cli("check", "lora_rank").stdout.split())
    assert "lora_rank is a parameter. The inner width" in text
    assert "Values: a whole number from 1 to 1024 Default: 2 Applies: it needs tuning: lora" in text
    assert "--set tuning=lora --set lora_rank=2" in text
    assert "In this search" not in text
    [epochs] = json.loads(cli("check", "parameters.epochs", "--json").stdout)
    assert (epochs["methods"]["coop"], epochs["default"]) == ("200", "50")
    assert "pre" not in epochs["methods"]


def test_check_explains_each_key_of_a_map(cli):
    explained = json.loads(cli("check", "asha", "--json").stdout)
    assert [each["key"] for each in explained] == ["asha", "asha.first_rung", "asha.reduction"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("gate_width", "not set, so it takes 7"),
        ("encoder", 'searched over ["gate", "none"]'),
        ("lr", "fixed at 0.5"),
        ("epochs", "not set, so it takes 200"),
        ("lora_rank", "it applies to no trial"),
        ("shots", "3"),
        ("seeds", "not set"),
    ],
)
def test_check_gives_the_value_in_a_search_and_knows_its_plugins(cli, tmp_path, key, value):
    (tmp_path / "gate.py").write_text(PLUGIN)
    (tmp_path / "mine.yaml").write_text(
        "plugins: [gate.py]\nshots: 3\nparameters: {method: coop, encoder: [gate, none]}"
    )
    [explained] = json.loads(cli("check", key, "--space", "mine.yaml", "--set", "lr=0.5", "--json").stdout)
    assert explained["in_search"] == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check TRAINER.COOP.N_CTX", "Did you mean 'context_length'?"),
        ("check momentum", "momentum is fixed"),
        ("check gate_width", "add --space FILE"),
        ("check extends", "another search file"),
        ("check lr --out here", "--out and --address"),
        ("check", "--space encoders"),
    ],
)
def test_check_advises_on_what_it_cannot_explain(cli, arguments, message):
    assert message in cli(*arguments.split(), status=2).stderr


@pytest.mark.parametrize("key", [*SETTINGS, *BUILT_IN.parameters])
def test_each_keys_example_is_valid_and_sets_it_in_both_forms(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("about.yaml").write_text("cat: A small animal.")
    Path("my_encoder.py").write_text(PLUGIN)
    Path("my_method.py").write_text(
        "import pretune\nclass Mine(pretune.Part):\n    family, name = 'method', 'my_method'"
    )
    Path("my_table").mkdir()
    Path("photos").mkdir()
    example = explain_key(key, None)[0]
    Path("example.yaml").write_text(example.in_file)
    by_flags = load_definition(None, flags.overrides(shlex.split(example.flags)[1::2]))
    assert by_flags.as_document() == load_definition("example.yaml", {}).as_document()
    assert SETTINGS[key].attribute in by_flags.given if key in SETTINGS else key in by_flags.space.fixed


def test_the_reference_pages_are_current():
    for name, page in reference_pages().items():
        assert (Path(__file__).parents[2] / "docs/reference" / name).read_text("utf-8") == page


@pytest.mark.parametrize("method", ABOUT)
def test_each_methods_count_is_that_of_its_model_on_one_class(method):
    backbone = vit_b_16()
    parts = BUILT_IN.parts_of(BUILT_IN.fill(BUILT_IN.configure({"method": method}), backbone.text.tokenizer, "a {}."))
    model = Model(parts, Towers(backbone.text, backbone.image, frames=8), ["cat"])
    count = sum(weight.numel() for weight in model.parameters()) + 512 * sum(len(part.learns) for part in parts)
    assert count == sum(map(int, re.findall(r"\d+", ABOUT[method].trained.replace(",", ""))))


def test_the_page_has_every_part_once(page):
    modules = {sys.modules[part.__module__] for part in BUILT_IN.parts}
    assert [module.__name__ for module in modules if page.count(docstring(module)[:60]) != 1] == []


def test_the_page_names_every_column_of_the_data_frames():
    search = pretune.load_search(STORED / "search-v1")
    columns = [name for name in (*search.to_dataframe(), *search.curves()) if not name.startswith("params_")]
    assert [name for name in columns if f"`{name}`" not in docstring(frames)] == []


@dataclass
class HalfDocumented:
    old: int
    """It has a docstring."""
    new: int


def test_a_field_without_a_docstring_stops_the_page():
    with pytest.raises(ValueError, match=r"HalfDocumented\.new needs a docstring"):
        list(described(HalfDocumented))
