"""What a search counts on: the bar at each rung, and the number of its trials."""


import pytest

from pretune.config.spec import load_spec
from pretune.runs.records import Record
from pretune.search.sampling import Sampling
from pretune.training.history import Point


@pytest.mark.parametrize("resumed", [False, True])
def test_a_trial_that_diverges_after_a_rung_sets_no_bar_there(resumed):
    spec = load_spec(None, {"epochs": 10, "lr": {"low": 0.001, "high": 0.1}})
    sampling, trials = Sampling(spec.space, spec.settings, []), []
    for number, objective in enumerate([40.0, 90.0]):
        params, _ = sampling.propose(number)
        trials.append(Record("trial", number, params, 0, curve=[Point(2, 0.0, None, objective)]))
        assert sampling.passes(trials[-1], 0, objective)
    trials[1].end("failed", {})
    sampling.hear(trials[1])
    if resumed:
        sampling = Sampling(spec.space, spec.settings, trials)
    assert sampling.passes(Record("trial", 2, params, 0), 0, 50.0)
    assert not sampling.passes(Record("trial", 3, params, 0), 0, 44.0), "the others still set it, at 45"
