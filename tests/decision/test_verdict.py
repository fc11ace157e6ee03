"""What records add up to, on records that are made by hand."""

from dataclasses import replace

import numpy as np
import pytest
from reports import manifest_of
from scipy import stats

from pretune.config.request import load_definition
from pretune.data.listing import Listing
from pretune.decision import wording
from pretune.decision.comparison import ImageNoise, contributions, difference_interval
from pretune.decision.plan import owed, what_is_lacking
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.results import FullResult, Predictions, Provenance, Result, Score, harmonic_mean
from pretune.search.opening import _continuing
from pretune.store.folder import SearchFolder
from pretune.store.run import Run

LISTING = Listing(list("abcd"), 2, [f"{at}.png" for at in range(400)], [at // 100 for at in range(400)])
LABELS = np.array(LISTING.labels)
SEEDS = (1001, 2001, 3001)
THIRD_WINS = ([(50, 50)] * 3, [(60, 60)] * 3, [(61, 61)] * 3, [(70, 70), (70, 70), (75, 75)])


def guesses(right):
    return np.where(right, LABELS, LABELS ^ 1)


def h_of(right):
    return harmonic_mean(100 * right[:200].mean(), 100 * right[200:].mean())


@pytest.fixture
def decide(tmp_path):
    """Each configuration has a validation H and a test H for each seed. A test H of `None` is a failed run."""
    folder = SearchFolder(tmp_path)

    def save(role, number, params, draw, val, test, source=None):
        run = Run(
            role, number, params, draw, shots=16, draw=draw, sources=[] if source is None else [("trial", source)]
        )
        results = {}
        if test is not None:
            result = Result(Score(val, val, val), Score(test, test, test), val, 1, 1, None, Provenance())
            results["data"] = FullResult(
                **vars(result), prompt=b"prompt", tested=Predictions(guesses(np.arange(400) % 100 < test))
            )
        run.end("complete" if results else "failed", results)
        folder.save(run, results)

    def decide(defaults, *trials):
        latest = {"confirm": True, "confirm.top": len(trials)}
        manifest = manifest_of(["data"], latest | {"trials": len(trials)}, defaults=[{"method": "pre", "lr": 0}])
        folder.save_manifest(manifest, {"data": LISTING})
        save("baseline", 0, {"method": "zeroshot", "template": "a {}"}, 1, 40.0, 40)
        for at, runs in enumerate([defaults, *trials]):
            params, source = {"method": "pre", "lr": at}, at - 1 if at else None
            save("trial" if at else "baseline", at - 1 if at else 1, params, 1, 90.0 - at, 50)
            for step, (val, test) in enumerate(runs):
                save("confirmation", 3 * at + step, params, SEEDS[step], float(val), test, source)
        return Search.open(tmp_path)

    return decide


def sentences(verdict):
    comparisons = (wording.comparison_text(each, verdict) for each in verdict.comparisons)
    return "\n".join([wording.headline(verdict), *comparisons, *wording.caveats(verdict)])


def test_validation_chooses_even_when_test_would_choose_otherwise(decide):
    search = decide([(50, 50), (50, 51), (50, 52)], [(60, 90), (60, 91), (60, 92)], [(61, 72), (70, 70), (62, 74)])
    assert (search.best.number, search.verdict.best.trial, search.winner.draw) == (0, 1, 2001)
    assert [(each.rival, each.difference, each.within_noise) for each in search.verdict.comparisons] == [
        ("trial 0", -19, False),
        ("pre defaults", 21, False),
        ("zero-shot 'a {}'", 32, False),
    ]
    assert "Best configuration: trial 1, with test H 72.0 ± 2.0 over 3 seeds." in sentences(search.verdict)
    assert "trial 0 is better" in sentences(search.verdict)


def test_a_lead_that_seeds_could_explain_is_called_noise(decide):
    verdict = decide([(60, 64), (60, 63), (60, 66)], [(70, 58), (70, 70), (70, 76)]).verdict
    against = verdict.comparisons[0]
    seeds_alone = stats.ttest_rel([58, 70, 76], [64, 63, 66]).confidence_interval(1 - 0.05 / len(verdict.comparisons))
    assert against.difference == pytest.approx(3.67)
    assert seeds_alone.high < against.high < seeds_alone.high + 0.5
    assert wording.comparison_text(against, verdict).endswith("within noise.")


def test_seeds_that_agree_do_not_make_a_few_images_certain(decide):
    against = decide([(60, 70), (60, 70), (60, 70)], [(70, 71), (70, 70), (70, 71)]).verdict.comparisons[0]
    assert against.within_noise


def test_the_defaults_win_when_no_trial_beats_them_and_a_trial_that_diverged_once_never_does(decide):
    search = decide([(60, 60), (61, 60), (60, 60)], [(99, 99), (99, None), (99, 99)], [(55, 80), (55, 80), (55, 80)])
    assert (search.verdict.best.kind, search.winner.source, search.winner.draw) == ("defaults", None, 2001)
    assert "No trial that was rerun on those seeds did better" in sentences(search.verdict)
    assert "1 of the 3 runs of trial 0 failed." in sentences(search.verdict)


def test_half_a_confirmation_decides_nothing(decide):
    search = decide([(50, 50), (50, 50)], [(60, 60)], [(70, 70)])
    assert (search.verdict.confirmed, search.winner.role, search.winner.number) == (False, "trial", 0)
    assert "unconfirmed" in sentences(search.verdict)
    assert "test images alone" in sentences(search.verdict)


def restarted(search, *more, **latest):
    return Search(
        search.folder, replace(search.manifest, settings={"average_seeds": False} | latest), [*search.runs, *more]
    )


def like(search, role, **changes):
    return replace(next(run for run in search.runs if run.role == role), **changes)


@pytest.mark.parametrize(
    "latest", [{}, {"confirm": True, "confirm.top": 1}, {"confirm": True, "confirm.seeds": 2}], ids=str
)
def test_no_setting_of_a_later_start_puts_a_finished_confirmation_aside(decide, latest):
    search = decide(*THIRD_WINS)
    again = restarted(search, **latest)
    assert (again.winner.source, again.winner.draw, what_is_lacking(again)) == (2, 3001, None)
    assert again.verdict == search.verdict


def test_a_confirmation_stands_until_more_seeds_or_new_leaders_are_through(decide):
    search = decide(*THIRD_WINS)
    begun = restarted(search, like(search, "confirmation", number=12, draw=4001), confirm=True, **{"confirm.seeds": 4})
    assert (begun.verdict, what_is_lacking(begun)) == (search.verdict, "its leaders are confirmed on 3 of 4 seeds")

    leader = like(search, "trial", number=3, params={"method": "pre", "lr": 9})
    leader.results = {"data": replace(leader.result, objective=99.0)}
    extended = restarted(search, leader)
    assert (extended.best.number, extended.winner, extended.verdict.unconfirmed_leaders) == (3, search.winner, [3])
    assert "left out of this verdict: trial 3." in sentences(extended.verdict)

    runs = [
        replace(leader, role="confirmation", number=12 + at, draw=seed, sources=[("trial", 3)])
        for at, seed in enumerate(SEEDS)
    ]
    halfway = restarted(search, leader, *runs[:2], confirm=True)
    assert (halfway.winner, what_is_lacking(halfway)) == (search.winner, "its leaders are not yet confirmed")
    assert restarted(search, leader, *runs, confirm=True).winner.source == 3


def test_whatever_was_confirmed_once_gets_every_seed_that_any_start_began(decide):
    search = decide(*THIRD_WINS)
    runs = [*search.runs, like(search, "confirmation", number=12, draw=4001)]
    definition = _continuing(
        load_definition(None, {"lr": [1, 2, 3], "confirm.top": 1, "average_seeds": False}), search.manifest, runs
    )
    [stage] = owed(Search(search.folder, replace(search.manifest, settings=definition.settings.by_key()), runs))
    assert [(run.source, run.draw) for run in stage.runs] == [(0, 4001), (1, 4001), (2, 4001)]


@pytest.mark.parametrize(
    ("redrawn", "words"), [(["train", "val"], "each with its own draw of shots"), (["val"], "all with the same shots")]
)
def test_fresh_shots_are_claimed_only_where_the_draws_differ(decide, redrawn, words):
    search = decide(*THIRD_WINS)
    verdict = Search(search.folder, replace(search.manifest, redrawn=redrawn), search.runs).verdict
    assert wording.seeds_text(verdict) == words
    assert ("Every seed trained on the same images" in sentences(verdict)) == (redrawn == ["val"])


@pytest.mark.parametrize(("seed_noise", "at_most"), [(0.0, 1.0), (0.5, 0.995)])
def test_the_interval_covers_a_true_difference_of_zero_as_often_as_it_claims(seed_noise, at_most):
    """Two equally good configurations, each with its own liking for each image, and its own luck on each seed."""
    generator, covered = np.random.default_rng(0), []
    for _ in range(600):
        ease = generator.normal(0.8, 1, 400) + generator.normal(0, 0.7, (2, 1, 400))
        ours, theirs = ease + generator.normal(0, seed_noise, (2, 3, 1)) + generator.normal(0, 0.2, (2, 3, 400)) > 0
        differences = [h_of(a) - h_of(b) for a, b in zip(ours, theirs, strict=True)]
        shares = [np.mean([contributions(guesses(run), LISTING) for run in runs], axis=0) for runs in (ours, theirs)]
        low, high = difference_interval(differences, ImageNoise.of(shares[0] - shares[1], LISTING, "h"), 1)
        covered.append(low <= 0 <= high)
    assert 0.93 <= np.mean(covered) < at_most


@pytest.mark.parametrize("copies", [1, 5])
def test_four_equal_rivals_are_all_within_noise_nineteen_times_in_twenty_even_among_copies(copies):
    generator, groups, all_hold = np.random.default_rng(0), np.arange(400) // copies, []
    for _ in range(400):
        ours, *rivals = (contributions(guesses(each[groups] < 0.7), LISTING) for each in generator.random((5, 400)))
        noises = [ImageNoise.of(ours - each, replace(LISTING, groups=groups.tolist()), "h") for each in rivals]
        ends = [
            difference_interval([(ours - each).sum()], noise, 4) for each, noise in zip(rivals, noises, strict=True)
        ]
        all_hold.append(all(low <= 0 <= high for low, high in ends))
    assert 0.93 <= np.mean(all_hold) < 0.99


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 0, 1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("gained", [0, 1, 3, -3])
def test_three_images_give_an_interval_that_is_possible_wide_and_decides_nothing(labels, gained):
    listing = Listing([*"abc"], 3, [*"xyz"], labels)
    differences = np.sign(gained) * contributions(np.where(np.arange(3) < abs(gained), labels, -1), listing)
    low, high = difference_interval([differences.sum()], ImageNoise.of(differences, listing, "balanced"), 1)
    assert -100 <= low < 0 < high <= 100
    assert low <= round(differences.sum(), 6) <= high
    assert high - low > 100


def test_one_seed_never_makes_one_trained_configuration_better_than_another(decide):
    search = decide([], [])
    trial = next(run for run in search.runs if run.role == "trial")
    result = replace(trial.result, test=Score(90, 90, 90))
    results = {
        "data": FullResult(**vars(result), prompt=b"prompt", tested=Predictions(guesses(np.arange(400) % 100 < 90)))
    }
    trial.end("complete", results)
    search.folder.save(trial, results)
    defaults, zero_shot = search.verdict.comparisons
    assert (defaults.low > 30, defaults.within_noise, zero_shot.within_noise) == (True, True, False)
    assert wording.comparison_text(defaults, search.verdict).endswith(": one seed cannot tell which is better.")
    assert wording.comparison_text(zero_shot, search.verdict).endswith(": trial 0 is better on this seed.")


def test_the_images_contributions_add_up_to_h():
    right = np.random.default_rng(0).random(400) < np.repeat([0.9, 0.4], 200)
    assert contributions(guesses(right), LISTING).sum() == pytest.approx(h_of(right))


def grid(path, settings, *runs):
    """Each run is a rate, a number of shots, a seed, and a score unless it failed."""
    folder = SearchFolder(path)
    folder.save_manifest(manifest_of(["data"], {"sampler": "grid", "trials": 6, **settings}), {})
    for number, (lr, shots, seed, h) in enumerate(runs):
        run = Run("trial", number, {"method": "pre", "lr": lr}, seed, shots=shots, draw=seed)
        result = Result(Score(h, h, h), Score(h, h, h), h, 1, 1, None, Provenance())
        results = {"data": FullResult(**vars(result), prompt=b"prompt")} if h else {}
        run.end("complete" if h else "failed", results)
        folder.save(run, results)
    return Search.open(path)


def test_an_unfinished_grid_compares_its_cells_on_the_seeds_that_all_have(tmp_path):
    search = grid(tmp_path, {"seeds": [1, 2, 3]}, (0.1, 16, 1, 40.0), (0.2, 16, 1, 80.0), (0.1, 16, 2, 90.0))
    assert (search.verdict.best.params["lr"], search.verdict.confirmed, search.winner.number) == (0.2, False, 1)


def test_an_unfinished_grid_whose_whole_seeds_failed_is_won_by_what_did_not(tmp_path):
    search = grid(tmp_path, {"seeds": [1, 2, 3]}, (0.1, 16, 1, None), (0.2, 16, 1, None), (0.1, 16, 2, 90.0))
    assert (search.verdict.best.params["lr"], search.winner.number) == (0.1, 2)


def test_a_grid_over_shots_has_no_winner(tmp_path):
    search = grid(tmp_path, {"shots": [4, 16]}, (0.1, 4, 1, 40.0), (0.1, 16, 1, 80.0))
    assert (search.best, search.verdict, len(search.table)) == (None, None, 2)
    with pytest.raises(InputError, match="a list of shots, and has no winner"):
        search.required_winner()


def test_a_tie_is_called_one(decide):
    tied = decide([(60, 60)] * 3, [(60, 60)] * 3)
    assert "only a tie-break chose it" in sentences(tied.verdict)
