"""What a search counts on: the bar at each rung, and the number of its trials."""

from pathlib import Path

import pytest
from watching import Spy

from pretune.config.request import load_definition
from pretune.decision.budget import Budget
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.results import EpochScore
from pretune.search import driver
from pretune.search.sampling import Sampling
from pretune.store.run import Run


@pytest.mark.parametrize("resumed", [False, True])
def test_a_trial_that_diverges_after_a_rung_sets_no_bar_there(resumed):
    definition = load_definition(None, {"epochs": 10, "lr": {"low": 0.001, "high": 0.1}})
    sampling, trials = Sampling(definition.space, definition.settings, []), []
    for number, objective in enumerate([40.0, 90.0]):
        params, _ = sampling.propose(number)
        trials.append(Run("trial", number, params, 0, curve=[EpochScore(2, 0.0, None, objective)]))
        assert sampling.passes(trials[-1], 0, objective)
    trials[1].end("failed", {})
    sampling.hear(trials[1])
    if resumed:
        sampling = Sampling(definition.space, definition.settings, trials)
    assert sampling.passes(Run("trial", 2, params, 0), 0, 50.0)
    assert not sampling.passes(Run("trial", 3, params, 0), 0, 44.0), "the others still set it, at 45"


@pytest.mark.parametrize(("template", "planned"), [("a sketch of {}.", 4), ("a photo of a {}.", 2)])
def test_a_grid_plans_the_cells_that_an_unfixed_template_brings(
    clip_name, images, tracking_uri, in_process, tmp_path, template, planned
):
    grid = {"data": images, "backbone": clip_name, "sampler": "grid", "method": "gda", "head_strength": [1, 2]}
    for given in ({"template": template}, {}):
        result = driver.search(load_definition(None, grid | given | {"views": 1}), tmp_path, tracking_uri, Spy())
    search = Search.open(Path(result.out))
    assert (search.planned, len(result.trials), what_is_lacking(search)) == (planned, planned, None)


def test_a_sampler_plans_for_earlier_trials_that_differ_only_in_what_is_now_unfixed():
    definition = load_definition(None, {"method": "gda", "head_strength": [1, 2]})
    earlier = [
        Run(
            "trial",
            number,
            definition.registry.configure({"method": "gda", "head_strength": 1, "template": template}),
            0,
        )
        for number, template in enumerate(["a sketch of {}.", "a toy {}."])
    ]
    assert Budget(definition.settings, definition.space, earlier).planned() == 3
