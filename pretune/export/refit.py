"""Going back to the search's images: to see that they are the same, and to train on all their classes."""

import tempfile
from dataclasses import replace
from pathlib import Path

from pretune.config.keys import as_setting
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.choice import Chosen
from pretune.model.saved import Prompt
from pretune.observer import Observer
from pretune.search.driver import train
from pretune.search.results import RunResult
from pretune.search.selecting import drawn_again


def check_data(search: Search, choice: Chosen, observer: Observer) -> None:
    try:
        load_definition(None, {"data": choice.data}, searching=False)
    except InputError as error:
        raise InputError(f"The search's images are not at {choice.data}. Say where they are now: --data D") from error
    observer.stage(f"Comparing {choice.data} with the search's images")
    if not drawn_again(search, choice.dataset, choice.data, [choice.run.drawn]):
        raise InputError(
            f"{choice.data} does not hold the images that the search had. Say where those are: --data D. To train on "
            "other images, export without --refit and --data, and give them to pretune train --config."
        )


def refit(config: Path, select_on: str, device: str | None, observer: Observer) -> tuple[Prompt, RunResult]:
    """Train the very file that is exported. The prompt keeps the mark of how its configuration was chosen."""
    with tempfile.TemporaryDirectory() as folder:
        definition = load_definition(config, {as_setting("device"): device} if device else {}, searching=False)
        trial = train(definition, Path(folder), None, observer)
        assert trial.prompt
        return replace(Prompt.load(Path(trial.prompt)), select_on=select_on), trial
