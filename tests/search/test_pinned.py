"""What stored searches conclude, and which runs each kind of command makes."""

import json

import pinned
import pytest

EXPECTED = json.loads((pinned.STORED / "pinned.json").read_text())


@pytest.mark.parametrize("name", pinned.SEARCHES)
def test_a_stored_search_keeps_its_runs_its_winner_and_its_verdict(name):
    assert pinned.stored_results(name) == EXPECTED["stored"][name]


@pytest.mark.usefixtures("in_process", "without_onednn", "rough_probe")
@pytest.mark.parametrize("name", pinned.COMMANDS)
def test_a_command_makes_the_same_runs_with_the_same_seeds(name, ten, tracking_uri, tmp_path):
    assert pinned.runs_of(name, ten, pinned.BUNDLED, tmp_path / "out", tracking_uri) == EXPECTED["commands"][name]
