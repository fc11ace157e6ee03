"""What the page and the terminal say of reruns, objectives, costs, equal budgets and edited spaces."""

import re
from dataclasses import replace

import pytest
import reports
import tiny
from reports import LISTING, RATES, ZERO_SHOT, Page, by_hand, pre, terminal
from watching import Spy

from pretune.config.request import load_definition
from pretune.config.space import Choice, Range
from pretune.decision.groups import spread
from pretune.decision.search import Search
from pretune.decision.table import Table
from pretune.formatting import percent
from pretune.report.evidence import Reruns, arms_sheet, arms_text
from pretune.report.page.course import cost_section
from pretune.report.page.paper import paper_sections
from pretune.report.page.parameters import parameters_section
from pretune.report.page.ranking import leaderboard_section
from pretune.report.runs import whole_space
from pretune.report.sheets import cell_text, datasets_sheet, signed
from pretune.results import Rounded
from pretune.search import driver
from pretune.training.workers import InProcessExecutor


def test_reruns_of_an_unfinished_confirmation_are_shown_beside_the_verdict_that_they_contradict(tmp_path):
    reports.half_confirmed(tmp_path)
    page, printed = Page(tmp_path), terminal(tmp_path)
    assert page.table("reruns", "Rerun of", "Seed", "Val H", "Test H", "Test change") == [
        ("trial 0", "1001", "33.0", "31.0", "-47.0"),
        ("trial 1", "1001", "50.0", "51.0", "-23.0"),
    ]
    assert "trial 1 is ahead of trial 0" in page.files[0].with_name("standings.tex").read_text()
    assert "trial 0 1001 complete 33.0 -47.0 31.0 -47.0" in printed
    for text in (page.text["verdict"], printed):
        assert "Best on one seed, unconfirmed: trial 0, with test H 78.0." in text
        assert "test H changed by -47.0 to -23.0 points" in text
        assert "trial 1 is ahead of trial 0 by 17.0 in validation H and by 20.0 in test H" in text
        assert "several points" not in text


def test_only_the_reruns_beyond_a_finished_confirmation_are_set_apart(tmp_path):
    add = by_hand(tmp_path, confirm=True)
    for number, rate in enumerate((0.01, 0.1)):
        add("trial", number, (70 - number, 70), (70, 70), params=pre(lr=rate))

    def rerun(number, score, **more):
        source, scores = number % 2, score and (score, score)
        params = pre(lr=(0.01, 0.1)[source])
        add("confirmation", number, scores, scores, params=params, source=source, draw=1001 + number // 2, **more)
        return Reruns(Search.open(tmp_path))

    for number, score in enumerate((70, 60, 70)):
        assert not any("ahead" in each for each in rerun(number, score).findings())
    assert [*rerun(3, 60).findings()] == []
    reruns = rerun(4, None, state="failed", error="Training diverged.")
    assert [row[:3] for row in reruns.sheet().rows] == [["trial 0", 1003, "failed"]]
    assert "Of those, 1 failed." in reruns.findings()


@pytest.mark.parametrize(
    ("objective", "name", "val", "test"), [("new", "New", "90.0", "85.0"), ("all", "All", "50.0", "45.0")]
)
def test_the_objective_is_named_and_shown_wherever_h_would_be(tmp_path, objective, name, val, test):
    add = by_hand(tmp_path, objective=objective)
    add("baseline", 0, (30, 40), (30, 40), params=ZERO_SHOT, epochs=1, gflops=1)
    add("trial", 0, (60, 90), (55, 85), gflops=2)
    add("trial", 1, (99, 58), (99, 60), params=pre(lr=0.1), gflops=3)
    page, printed = Page(tmp_path), terminal(tmp_path)
    assert page.table("leaderboard", "Run", f"Val {name}", f"Test {name}", "Val H")[0] == ("trial 0", val, test, "72.0")
    assert page.table("standings", f"Val {name} mean")[0] == (val,)
    assert ("trial 0", val, "72.0") in page.table("pareto-front", "Run", f"Val {name}", "Val H")
    assert ("trial 0", val) in page.table("costs", "Run", f"Val {name}")
    assert page.table("comparisons", "Score") == [(f"test {name}",)]
    for chart in ("so far", "Learning curves", "by its cost"):
        assert f"Validation {name} (%)" in page.chart(chart)
    for text in (page.text["verdict"], printed):
        assert f"trial 0, with test {name} {test}." in text
    assert f"The objective is {name}." in page.files[0].with_name("standings.tex").read_text()
    assert re.search(rf"Run {name} Base New H All Settings\n.*\ntrial 0 {val} ", printed)
    assert not re.findall(r"(?:[vV]alidation|test) H\b", " ".join([*page.text.values(), printed]))


def test_a_figure_is_rounded_once_and_a_tie_break_does_not_move_it(tmp_path):
    assert cell_text(spread([47, 49, 47])) == "47.7 ± 1.2"
    assert (Rounded(82.353), percent(Rounded(82.353)), signed(Rounded(82.353)).text) == (82.35, "82.4", "+82.4")
    add = by_hand(tmp_path, trials=1)
    add("trial", 0, (65.25, 65.25), (50, 50), gflops=1)
    text = " ".join([*Page(tmp_path).text.values(), terminal(tmp_path)])
    assert "65.2" in text
    assert "65.3" not in text


def test_one_runs_h_is_the_same_in_every_column_of_a_papers_table(tmp_path):
    by_hand(tmp_path, sampler="grid")("trial", 0, (50, 50), (65.26, 65.26))
    search = Search.open(tmp_path)
    [trial] = search.runs
    # Its H is of the halves before they were rounded.
    trial.results = {"toy": replace(trial.result, test=replace(trial.result.test, h=65.25))}
    sheet = datasets_sheet(search.table, search.space)
    row = dict(zip(sheet.headings, map(cell_text, sheet.rows[0]), strict=True))
    assert row["H of means"] == row["H by seed"] == "65.2"


def test_a_mean_over_data_sets_is_the_same_in_the_verdict_and_the_leaderboard(tmp_path):
    by_hand(tmp_path)("trial", 0, (65.25, 65.25), (50, 50))
    search = Search.open(tmp_path)
    [trial] = search.runs
    # The mean of 65.25 and 65.26, with the tie-break.
    trial.results = {"toy": replace(trial.result, objective=65.2555)}
    sheet = leaderboard_section(search).files["leaderboard"]
    assert cell_text(sheet.rows[0][sheet.headings.index("Val H")]) == cell_text(search.verdict.best.val)


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    reports.two_methods(folder := tmp_path_factory.mktemp("methods"))
    return Page(folder), terminal(folder)


def test_runs_above_the_limit_are_ruled_out_and_are_no_faults(methods):
    page, printed = methods
    assert {("trial 3", "ruled out"), ("trial 4", "failed")} < {*page.table("leaderboard", "Run", "State")}
    assert page.table("effects", "Value", "Trials", "Failed")[:2] == [("coop", "3", "1"), ("pre", "2", "0")]
    for text in (page.text[""] + page.text["verdict"], printed):
        assert "3 complete, 1 pruned, 1 failed, 1 ruled out" in text
        assert "by the limit of 40 GFLOPs: pre defaults, trial 3." in text
        assert "Training diverged." in text
        assert not re.search("pre defaults failed|runs failed|max_gflops allows", text)


def test_the_score_is_drawn_against_the_cost_with_the_limit(methods):
    page, _ = methods
    assert page.table("costs", "Run", "GFLOPs")[-2:] == [("trial 1", "30.0"), ("trial 5", "35.0")]
    assert re.findall(r"trial \d", page.text["score-against-cost"].partition("Settings")[2]) == ["trial 0", "trial 1"]
    assert ">limit<" in page.chart("by its cost")


def test_equal_costs_take_a_sentence_and_no_chart(tmp_path):
    add = by_hand(tmp_path, max_gflops=50)
    add("trial", 0, (50, 50), (50, 50), gflops=35.13)
    add("trial", 1, (60, 60), (50, 50), gflops=35.13)
    [sentence] = cost_section(Search.open(tmp_path)).blocks
    assert re.search(r"takes 35.13 GFLOPs an image, so .* The limit is 50 GFLOPs\.", sentence.text)


def test_a_search_that_is_all_above_the_limit_says_so(tmp_path):
    by_hand(tmp_path, max_gflops=1, trials=1)("trial", 0, None, gflops=2)
    text = Page(tmp_path).text["verdict"]
    assert "Every trial is above max_gflops" in text
    assert not re.search("failed|finish", text)


def test_an_equal_budget_shows_what_each_method_got_and_names_the_papers_rows_for_them(methods):
    page, printed = methods
    assert page.table("budget", "Budget of", "Best", "Val H", "Test H", "Trials", "Pruned", "Training time") == [
        ("coop", "trial 0", "70.0", "71.0", "3", "1", "75.0"),
        ("pre", "trial 1", "80.0", "79.0", "3", "0", "200.25"),
    ]
    assert "pre trial 1 80.0 79.0 3 2 0 0 1 3m 20s" in printed
    assert "not all had the same" not in printed
    assert "Test scores, of one run each." in page.text["over-the-seeds"]
    assert page.table("spreads", "Configuration", "H by seed mean", "Trials", "Training time")[:2] == [
        ("pre", "79.0", "3", "200.25"),
        ("coop", "71.0", "3", "75.0"),
    ]
    for ending, row in (("md", "\n| coop | 1 |"), ("tex", "\ncoop & 1 &")):
        assert row in page.files[0].with_name(f"spreads.{ending}").read_text()


def test_a_methods_former_leader_has_no_row_in_the_papers_table_and_unequal_shares_are_admitted(tmp_path):
    add = by_hand(tmp_path, equal_budget="method", method=["coop", "pre", "kgcoop"], confirm=True, trials=3)
    trials = [pre(method="coop"), pre(), pre(lr=0.1)]
    for source, params in enumerate(trials):
        scores = (60 + source, 60)
        add("trial", source, scores, scores, params=params)
        for seed in range(2):
            add("confirmation", 3 * seed + source, scores, scores, params=params, source=source, draw=1001 + seed)
    search = Search.open(tmp_path)
    first, *_, section = paper_sections(Table.of(search), None)
    assert [row[0] for row in first.files["paper-table"].rows] == ["PRE", "CoOp"]
    assert [row[:2] for row in section.files["spreads"].rows] == [["pre", 2], ["coop", 2]]
    assert "not all had the same" in arms_text(search)
    assert [(row[0], row[1], cell_text(row[-1])) for row in arms_sheet(search).rows] == [
        ("coop", "trial 0", "-"),
        ("pre", "trial 2", "-"),
        ("kgcoop", None, "0s"),
    ]


def test_a_method_whose_best_trial_is_its_defaults_still_has_a_row_in_the_papers_table(tmp_path):
    add = by_hand(tmp_path, equal_budget="method", method=["coop", "pre"], confirm=True)
    for number, (params, source) in enumerate([(pre(method="coop"), 0), (pre(), None)]):
        add("trial", number, (60, 60), (60, 60), params=params, seconds=10)
        for seed in range(2):
            add("confirmation", 2 * seed + number, (60, 60), (60, 60), params=params, source=source, draw=1001 + seed)
    *_, section = paper_sections(Table.of(Search.open(tmp_path)), None)
    rows = section.files["spreads"].rows
    assert [(row[0], row[1], row[-2]) for row in rows] == [("coop", 2, 1), ("pre", 2, 1), ("pre defaults", 2, None)]


def test_an_edited_space_is_listed_and_its_earlier_trials_keep_their_own_values(tmp_path):
    reports.edited(tmp_path)
    page, printed = Page(tmp_path), terminal(tmp_path)
    assert "BackbonesViT-B-16:openai, small" in page.text[""]
    [first, second] = page.table("space-versions", "Version", "Began (UTC)", "Trials", "Parameters")
    assert (first[:3], second[:3]) == (("1", "", "10"), ("2", "1970-01-02 00:00", "10"))
    assert all(change in second[3] for change in ("epochs was 4 and is now 6", 'backbone was "ViT-B-16:openai" and'))
    board = page.table("leaderboard", "Run", "Space", "encoder", "epochs", "lr", "backbone", "Val H")
    assert board[0][:6] == ("trial 0", "1", "mlp", "4", "0.001", "ViT-B-16:openai")
    assert "Outside the latest version: trial 0, trial 2," in page.text["leaderboard"]
    assert [row[-1] for row in board if row[0] == "pre defaults"] == ["52.0"]

    effects = page.table("effects", "Parameter", "Value", "Trials")
    for name in ("backbone", "encoder", "epochs", "lr"):
        assert sum(int(trials) for parameter, _, trials in effects if parameter == name) == 20
    assert ("lr", "0.001 to 0.00398", "4") in effects
    assert ("encoder", "matters") in page.table("importance", "Parameter", "Finding")
    assert "backbone=ViT-B-16:openai, its backbone's best zero-shot" in page.text["gains-by-class"]
    for text in (page.text["verdict"], printed):
        assert "no longer holds trial 0, which has lr=0.001 epochs=4 encoder=mlp." in text
        assert "11.0" not in text


def test_a_grid_tells_apart_the_cells_that_differ_only_in_what_an_edit_fixed(tmp_path):
    add = by_hand(tmp_path, earlier=[{"method": "pre", "epochs": 4, "lr": [0.01, 0.1]}], sampler="grid")
    add("trial", 0, (50, 50), (50, 50), params=pre(epochs=4), epochs=4)
    add("trial", 1, (60, 60), (60, 60), space=2)
    assert re.findall(r"(?m)^lr=0.01 epochs=(\d)", terminal(tmp_path)) == ["4", "6"]


def test_a_range_that_was_once_a_word_or_zero_or_is_lacking_breaks_nothing(tmp_path):
    earlier = [{"method": "pre", "weight": value, "shared": [True]} for value in ("auto", 0)]
    add = by_hand(tmp_path, {"toy": LISTING}, earlier=earlier, weight=RATES, lr=0.01, trials=16)
    for number, weight in enumerate(["auto", 0, None, *(0.001 * step for step in range(1, 14))]):
        add("trial", number, (50 + number, 50), (50, 50), params=pre() | ({} if weight is None else {"weight": weight}))
    search = Search.open(tmp_path)
    searched = whole_space(search).searched
    assert (searched["weight"], searched["shared"]) == (Range(0.0, 0.1), Choice((True,)))
    files = parameters_section(search).files
    assert [row[1:3] for row in files["effects"].rows if row[0] == "weight"] == [["0 to 0.02", 14]]
    assert [row[0] for row in files["importance"].rows] == ["weight"]


@pytest.mark.usefixtures("without_onednn")
def test_a_trained_winner_of_the_second_backbone_is_read_with_that_one(clip_name, images, tracking_uri, tmp_path):
    second = tiny.write_open_clip(tmp_path / "second", seed=1, vision={"layers": 4})
    given = {"data": images, "backbone": [clip_name, second], "augment": ["none", "light"], "objective": "all"}
    given |= {"epochs": 1, "views": 1, "trials": 1, "enqueue": [{"backbone": second, "augment": "none"}]}
    driver.search(
        load_definition(None, given), tmp_path / "out", tracking_uri, Spy(), executor=InProcessExecutor(gpu=False)
    )
    page = Page(tmp_path / "out")
    assert page.spy.notes == []
    assert page.table("nearest-words", "Word")
    assert page.table("leaderboard", "Run", "backbone", "augment")[0] == ("trial 0", second, "none")
    assert f"backbone={second}, its backbone's best zero-shot" in page.text["gains-by-class"]
    assert "Validation All (%)" in page.chart("by its cost")
