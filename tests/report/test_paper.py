"""The tables and figures for a paper."""

import re

import pytest
from reports import LISTING, ZERO_SHOT, Page, by_hand, pre

from pretune.decision.search import Search
from pretune.decision.table import Table
from pretune.errors import InputError
from pretune.report.figures import plots_of
from pretune.report.paper import ablation_table, differences_table, scores_table
from pretune.report.sheets import Sheet, as_latex, as_markdown, cell_text
from pretune.results import harmonic_mean

GRID = {"sampler": "grid", "select_on": "none", "seeds": [1, 2]}


@pytest.fixture
def two_methods(tmp_path):
    published = {"method=coop": {"one": [99.0, 98.0, 98.5]}}
    add = by_hand(tmp_path, {"one": LISTING, "two": LISTING}, **GRID, method=["coop", "pre"], published=published)
    add("baseline", 0, (50, 50), [(50, 90), (30, 30)], params=ZERO_SHOT)
    add("trial", 0, (50, 50), [(78, 20), (40, 80)], params=pre(method="coop"), draw=1)
    add("trial", 1, (50, 50), [(82, 60), (40, 80)], params=pre(method="coop"), draw=2)
    add("trial", 2, (50, 50), [(80, 70), (60, 60)], draw=1)
    add("trial", 3, (50, 50), [(80, 70), (60, 62)], draw=2)
    return Table.of(Search.open(tmp_path))


def texts(sheet):
    return [[*map(cell_text, row)] for row in sheet.rows]


def test_methods_stand_against_data_sets_and_only_our_own_best_is_bold(two_methods):
    lines = as_markdown(scores_table(two_methods).sheet).splitlines()
    assert lines[0].startswith("| Method | one Base | one New | one H | two Base | two New | two H | Average Base |")
    assert lines[2:] == [
        "| Zero-shot | 50.0 | **90.0** | 64.3 | 30.0 | 30.0 | 30.0 | 40.0 | 60.0 | 48.0 |",
        "| CoOp | **80.0** | 40.0 | 53.3 | 40.0 | **80.0** | 53.3 | 60.0 | 60.0 | 60.0 |",
        "| CoOp (published) | 99.0 | 98.0 | 98.5 | - | - | - | - | - | - |",
        "| PRE | **80.0** | 70.0 | **74.7** | **60.0** | 61.0 | **60.5** | **70.0** | **65.5** | **67.7** |",
    ]


def test_a_published_average_brings_the_mean_of_hs_which_it_may_be(tmp_path):
    add = by_hand(tmp_path, {"one": LISTING, "two": LISTING}, **GRID, published={"PRE": {"average": [1.0, 2.0, 3.0]}})
    add("trial", 0, (50, 50), [(80, 40), (40, 80)], draw=1)
    sheet = scores_table(Table.of(Search.open(tmp_path))).sheet
    assert [row[-2:] for row in (sheet.headings, *texts(sheet))] == [
        ["H", "Mean of Hs"],
        ["60.0", "53.3"],
        ["3.0", "-"],
    ]


def test_a_difference_from_each_rival_is_that_of_the_tables_figures(two_methods):
    zero_shot, coop = two_methods.differences("pre")
    assert (zero_shot.rival.name, coop.rival.name, zero_shot.seeds) == ("Zero-shot", "CoOp", 2)
    assert coop.by_column["one"].difference == round(harmonic_mean(80, 70) - harmonic_mean(80, 40), 2)
    assert coop.overall.difference == round(harmonic_mean(70, 65.5) - 60, 2)
    assert texts(differences_table(two_methods, "CoOp").sheet)[1][:4] == ["PRE", "-21.3", "-7.2", "-7.7"]
    with pytest.raises(InputError, match=r"no row 'Cop'.*CoOp"):
        differences_table(two_methods, "Cop")


def test_an_ablation_has_a_column_for_each_part_that_differs(two_methods):
    sheet = ablation_table(two_methods).sheet
    assert sheet.headings == ["Method", "encoder", "Base", "New", "H", "Change"]
    assert texts(sheet) == [
        ["CoOp", "", "60.0", "60.0", "60.0", "-"],
        ["PRE", "bilstm", "70.0", "65.5", "67.7", "+7.7"],
    ]


def test_latex_has_four_data_sets_to_a_block_and_keeps_names_as_text():
    names = [f"set_{number}" for number in range(7)]
    groups = ["", *(name for name in names for _ in range(3))]
    latex = as_latex(Sheet(["Method", *"BNH" * 7], [["50% & more", *[1.0] * 21]], groups, frozenset([(0, 21)])))
    assert r"\begin{tabular}{l" + "r" * 12 + "}" in latex
    assert re.findall(r"multicolumn\{3\}\{c\}\{set\\_(\d)\}", latex) == [*"0123456"]
    assert [line.count(" & ") for line in latex.splitlines() if line.startswith(r"50\% \& more")] == [12, 9]
    assert r"Ours ($\lambda$=1)" in as_latex(Sheet(["Method"], [["Ours (λ=1)"]]))
    assert latex.splitlines()[-3].endswith(r"\textbf{1.0} \\")


def test_figures_show_the_shots_and_each_parameter_with_the_rest_held_alike(tmp_path):
    published = {"lr=0.1": {"toy": [9.0]}, "lr=0.001 shots=2": {"toy": [1.0]}}
    add = by_hand(tmp_path, **GRID, shots=[2, 8], lr=[0.001, 0.1], published=published)
    for number, (shots, rate) in enumerate([(2, 0.001), (2, 0.1), (8, 0.001), (8, 0.1)]):
        add("trial", number, (50, 50), (50 + number, 50), params=pre(lr=rate), shots=shots, draw=1)
    table = Table.of(Search.open(tmp_path))
    assert [bool(line.published) for line in table.lines] == [True, False, False, True]
    plots = plots_of(table)
    drawn = {
        file: {name: {x: line.summary.test.base.mean for x, line in points.items()} for name, points in plot.series}
        for file, plot in plots.items()
    }
    assert drawn == {
        "shots.pdf": {"PRE, lr=0.001": {2: 50, 8: 52}, "PRE, lr=0.1": {2: 51, 8: 53}},
        "parameter-lr.pdf": {"PRE, 2 shots": {0.001: 50, 0.1: 51}, "PRE, 8 shots": {0.001: 52, 0.1: 53}},
    }
    pdf = Page(tmp_path).files[0].with_name("shots.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 237\.6 ", pdf)
    assert b"/Type3" not in pdf
