"""The best prompt's context, as the words nearest to it. This alone needs the backbone."""

from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.parts.core.parameter import UNPROMPTED
from pretune.report.page.blocks import Section, Table
from pretune.report.runs import why_no_winner
from pretune.report.sheets import Cell, Number, Sheet
from pretune.store.run import label

_TITLE = "Nearest words"
_WORDS = 5


def words_section(search: Search, backbone: str | None, observer: Observer) -> Section:
    if not (winner := search.winner):
        return Section.absent(_TITLE, why_no_winner(search))
    if UNPROMPTED.holds(winner.params):
        return Section.absent(_TITLE, "The best prompt's text is a fixed template, and has no learned vectors.")
    from pretune.inference.backbone import matching_backbone
    from pretune.inference.nearest import nearest_words
    from pretune.model.saved import Prompt

    paths = {name: search.folder.prompt_path(winner, name) for name in winner.datasets or [""]}
    try:
        prompts = {name: Prompt.load(path) for name, path in paths.items() if path}
    except InputError as error:
        return _left_out(str(error), observer)
    trained_on = str(winner.params.get("backbone", search.settings.backbone))
    try:
        tower = matching_backbone(next(iter(prompts.values())), backbone or trained_on, observer).text
    except (InputError, OSError) as error:
        remedy = "" if "--backbone" in str(error) else " If the model has moved, give it with --backbone."
        return _left_out(f"{error}{remedy}", observer)

    several = bool(winner.datasets)
    shown: list[list[Cell]] = []
    rows: list[list[Cell]] = []
    for name, prompt in prompts.items():
        for number, words in enumerate(nearest_words(prompt.tensors["context"], tower, _WORDS), 1):
            start: list[Cell] = [name, number] if several else [number]
            shown.append([*start, *(f"{each.word or '(space)'} ({each.distance:.2f})" for each in words)])
            rows += [
                [*start, rank, each.word, Number(each.distance, f"{each.distance:.4f}")]
                for rank, each in enumerate(words, 1)
            ]
    first = ["Data", "Vector"] if several else ["Vector"]
    caption = (
        f"The tokens nearest to each context vector of {label(winner)}, with their Euclidean distances. "
        "They rarely make a sentence."
    )
    table = Table(Sheet([*first, "Nearest", *[""] * (_WORDS - 1)], shown), caption, limit=64)
    return Section(_TITLE, [table], {"nearest-words": Sheet([*first, "Rank", "Word", "Distance"], rows)})


def _left_out(cause: str, observer: Observer) -> Section:
    observer.note(why := f"The nearest words are left out. {cause}")
    return Section.absent(_TITLE, why)
