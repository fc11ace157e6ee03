"""The page as someone reads it who never saw the terminal."""

import re

import numpy as np
import reports
import tiny
from reports import Page, by_hand

from pretune.decision.comparison import share_interval
from pretune.formatting import percent
from pretune.results import Balanced, Provenance, Result, Rounded, Score, tie_broken
from pretune.store.folder import SearchFolder


def test_each_section_says_which_runs_it_shows_and_no_trial_looks_like_the_winner_if_a_rerun_is(tmp_path):
    reports.defaults_won(tmp_path)
    page = Page(tmp_path)
    assert "No trial that was rerun on those seeds did better" in page.text["verdict"]
    for section in ("verdict", "table-for-a-paper"):
        assert "Reruns on the fresh seeds 1001, 2001." in page.text[section]
    for section in ("leaderboard", "base-against-new", "progress-over-time", "learning-curves", "parameters"):
        assert "own seed 1. The verdict rests on reruns instead" in page.text[section]
    html = page.files[0].read_text("utf-8")
    assert re.findall(r'<tr class="strong">.*?>(.*?)<', html, re.DOTALL) == ["pre defaults"]
    assert not re.search(r'<td class="[^"]*best', html)
    assert not any("#d9730d" in page.chart(name) for name in ("Learning curves", "so far", "Base and New"))


def test_a_trial_that_is_the_winner_is_marked_as_that(tmp_path):
    add = by_hand(tmp_path)
    add("trial", 0, (40, 40), (41, 41))
    add("trial", 1, (50, 50), (30, 30), params=reports.pre(lr=0.1))
    page = Page(tmp_path)
    assert "The shaded row is the winner." in page.text["leaderboard"]
    assert "the winner, trial 1" in page.chart("Learning curves")


def test_a_search_without_a_winner_says_once_what_to_do_and_only_if_it_is_not_running(tmp_path):
    by_hand(tmp_path)("trial", 0, None, state="running")
    assert re.findall("[Rr]un it again|resumes", "".join(Page(tmp_path).text.values())) == ["resumes"]
    with SearchFolder(tmp_path).locked():
        assert re.findall("[Rr]un it again|resumes|still running", "".join(Page(tmp_path).text.values())) == [
            "still running"
        ]


def test_suspects_show_their_files_and_say_how_many_are_left(tmp_path, monkeypatch):
    reports.classifier(tmp_path / "search")
    rows = [f"{tiny.write_picture(tmp_path / f'{at}.png', at).name},{'ab'[at % 2]}" for at in range(24)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    assert "0.png" in Page(tmp_path / "search", data=[str(table)]).text["suspected-labels"]
    monkeypatch.setattr("pretune.decision.quality.Review.suspects", [0, 1, 2])
    monkeypatch.setattr("pretune.report.page.classifier._SUSPECT_TILES", 2)
    text = Page(tmp_path / "search", data=[str(table)]).text["suspected-labels"]
    assert "These are 2 of the 3. suspected-labels.csv lists them all." in text


def test_a_balanced_validation_score_and_an_intervals_ends_are_rounded_once():
    balanced = Balanced(Rounded(100 * 14 / 17), None)
    result = Result(Score(90.0), Score(), tie_broken(100 * 14 / 17, 0.5), 0, 1, balanced, Provenance())
    assert percent(result.validated) == "82.4"
    ends = [end for count in np.arange(5.0, 200) for end in share_interval(0.8, count)]
    assert any(percent(end) != percent(float(end)) for end in ends)
