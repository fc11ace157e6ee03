"""A winner whose prompt file is damaged. Its run is trained again, with the same configuration and seed."""

from dataclasses import replace

from pretune.errors import InputError
from pretune.model.saved import Prompt
from pretune.runs.naming import label
from pretune.runs.observer import Observer
from pretune.runs.records import Record
from pretune.runs.stored import StoredSearch


def is_winner_damaged(search: StoredSearch) -> bool:
    if not (winner := search.winner):
        return False
    paths = (search.folder.prompt_path(winner, name) for name in search.manifest.datasets)
    try:
        for path in filter(None, paths):
            Prompt.load(path)
    except InputError:
        return True
    return False


def reopen_damaged_winner(search: StoredSearch, observer: Observer) -> list[Record]:
    """Make it a run that was interrupted before its first epoch, and return the records. This needs the lock."""
    if not is_winner_damaged(search):
        return search.records
    winner = search.required_winner()
    observer.note(f"The prompt of the winner, {label(winner)}, is damaged or gone, so that run is trained again.")
    begun = replace(winner, state="running", started=0, ended=0, seconds=0, is_retrained=True)
    search.folder.save(replace(begun, curve=[], outcome=None, datasets={}))
    return search.folder.records_under(search.manifest)
