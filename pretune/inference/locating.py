"""From what the user typed as a prompt to the prompt."""

from pathlib import Path

from pretune.errors import InputError
from pretune.paths import user_path
from pretune.prompts.saved import Prompt
from pretune.search.folder import SearchFolder
from pretune.search.records import ranked
from pretune.training.history import PROMPT_FILE


def load_saved(typed: str | Path) -> Prompt:
    """A run's folder stands for its prompt, and a search's for its best trial's."""
    return Prompt.load(_find(user_path(typed)))


def _find(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"There is no prompt at {path}. Give a {PROMPT_FILE}, or the folder of a search or a run.")
    if not path.is_dir():
        return path
    folder = SearchFolder(path)
    if best := next(map(folder.prompt_path, ranked(folder.records())), None):
        return best
    if (path / PROMPT_FILE).is_file():
        return path / PROMPT_FILE
    raise InputError(f"{path} holds neither a {PROMPT_FILE} nor a complete trial. Give a prompt, or finish the search.")
