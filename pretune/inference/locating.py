"""From what the user typed as a prompt to the prompt. A served model needs none of this."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pretune.backbone.names import Precisions
from pretune.decision.search import Search
from pretune.errors import InputError, bullets
from pretune.model.prompt import Prompt
from pretune.paths import user_path
from pretune.results import PROMPT_FILE
from pretune.store.folder import RECORD_FILE, SearchFolder, parse_run


def load_saved(typed: str | Path, note: Callable[[str], None] = lambda text: None) -> Prompt:
    """A run's folder stands for its prompt, and a search's for its best one."""
    file = _find(user_path(typed), note)
    prompt = Prompt.load(file)
    return prompt if prompt.precisions.text else replace(prompt, precisions=Precisions(_recorded_precision(file)))


def held_out_answers(typed: str | Path) -> dict[str, str]:
    """Return the class that a classifier's search gave each image before it was fitted on it, by the image's hash."""
    path = user_path(typed)
    if not (path.is_dir() and SearchFolder.latest(path).manifest()):
        return {}
    return {
        review.listing.contents.get(image, ""): review.listing.classes[answer]
        for review in Search.open(path).with_a_winner(lambda _: None).reviews.values()
        for image, answer in zip(review.images, review.held_out.predicted, strict=True)
    }


def _recorded_precision(prompt: Path) -> str | None:
    """A prompt may lie beside a record that names it. A run on several data sets has a folder for each."""
    for folder in prompt.parents[:2]:
        with suppress(OSError, InputError):  # a prompt is of use without any record
            run = parse_run((folder / RECORD_FILE).read_bytes(), RECORD_FILE)
            is_its_own = prompt.name == PROMPT_FILE and (folder == prompt.parent or prompt.parent.name in run.datasets)
            return run.precision if is_its_own else None
    return None


def _find(path: Path, note: Callable[[str], None]) -> Path:
    if not path.exists():
        raise InputError(f"There is no prompt at {path}. Give a {PROMPT_FILE}, or the folder of a search or a run.")
    if not path.is_dir():
        return path
    if SearchFolder.latest(path).manifest():
        return winning_prompt(Search.open(path).with_a_winner(note))
    if (path / PROMPT_FILE).is_file():
        return path / PROMPT_FILE
    raise InputError(f"{path} holds neither a {PROMPT_FILE} nor a search. Give a prompt, or the folder that it is in.")


def winning_prompt(search: Search) -> Path:
    path, winner = search.folder.path, search.required_winner()
    if prompt := search.folder.prompt_path(winner):
        return prompt
    each = [str(search.folder.prompt_path(winner, name)) for name in winner.datasets]
    raise InputError(f"{path} has a best prompt for each data set. Give one of them:{bullets(each)}")
