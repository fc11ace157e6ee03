"""Going back to the search's images: to see that they are the same, and to train on all their classes."""

import tempfile
from dataclasses import replace
from pathlib import Path

from pretune.config.keys import as_setting
from pretune.config.spec import load_spec
from pretune.errors import InputError
from pretune.export.choice import Chosen
from pretune.model.saved import Prompt
from pretune.runs.observer import Observer
from pretune.runs.records import Listing
from pretune.runs.stored import StoredSearch
from pretune.search import single
from pretune.search.results import RunResult
from pretune.search.selecting import select_all


def check_data(search: StoredSearch, choice: Chosen, observer: Observer) -> None:
    settings, manifest, draw = search.settings, search.manifest, choice.draw
    settings = replace(settings, data=choice.data, shots=draw.shots, seed=draw.seed, seeds=None, confirm=False)
    try:
        spec = load_spec(None, {"data": choice.data}, searching=False)
    except InputError as error:
        raise InputError(f"The search's images are not at {choice.data}. Say where they are now: --data D") from error
    observer.stage(f"Comparing {choice.data} with the search's images")
    spec = replace(spec, settings=settings, edition=manifest.edition)
    [drawn] = select_all(spec, Observer(), [search.listings.get(choice.dataset)]).values()
    if len(search.settings.sources) == 1:
        same = drawn[draw].fingerprint() == manifest.draws.get(f"{draw.shots}/{draw.seed}", manifest.data_fingerprint)
    else:  # several data sets share one fingerprint
        same = Listing.of(drawn[draw]) == search.listings.get(choice.dataset)
    if not same:
        raise InputError(
            f"{choice.data} does not hold the images that the search had. Say where those are: --data D. To train on "
            "other images, export without --refit and --data, and give them to pretune train --config."
        )


def refit(config: Path, select_on: str, device: str | None, observer: Observer) -> tuple[Prompt, RunResult]:
    """Train the very file that is exported. The prompt keeps the mark of how its configuration was chosen."""
    with tempfile.TemporaryDirectory() as folder:
        spec = load_spec(config, {as_setting("device"): device} if device else {}, searching=False)
        trial = single.train(spec, Path(folder), None, observer)
        assert trial.prompt
        return replace(Prompt.load(Path(trial.prompt)), select_on=select_on), trial
