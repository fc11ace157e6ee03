"""The only sections that need more than the folder: thumbnails from the data, and nearest words from the backbone."""

from pathlib import Path

from pretune.data.dataset import SPLITS, Example, Reading
from pretune.data.pixel_range import PixelRules
from pretune.data.sources import is_path, load_dataset
from pretune.data.thumbnails import thumbnail
from pretune.decision.search import Search
from pretune.errors import InputError, cause_of
from pretune.observer import Observer
from pretune.parts.core.parameter import UNPROMPTED
from pretune.report.page.blocks import Paragraph, Section, Table, Tile
from pretune.report.sheets import Cell, Number, Sheet
from pretune.store.run import label

_SIDE = 160

_TITLE = "Nearest words"
_WORDS = 5


def examples_in(source: str, reading: Reading, observer: Observer) -> dict[str, Example]:
    """Return them by path, from every split, since files that were added since the search may move the cut."""
    if is_path(source) and not Path(source).exists():
        raise InputError(f"there is nothing at {source}")
    observer.stage(f"Reading {source}")
    dataset = load_dataset(source, reading)
    return {example.name: example for split in SPLITS for example in getattr(dataset, split)}


def tile_of(example: Example, pixels: PixelRules, truth: str, mistake: str) -> Tile | None:
    found = thumbnail(example, pixels, _SIDE)
    return Tile(*found, example.name, truth, mistake) if found else None


def left_out(name: str, error: Exception, observer: Observer) -> Paragraph:
    why = f"The images of {name} are left out: {cause_of(error)}. If they have moved, give them with --data."
    observer.note(why)
    return Paragraph(why, "quiet")


def words_section(search: Search, backbone: str | None, observer: Observer) -> Section:
    if not (winner := search.single_winner):
        return Section.absent(_TITLE, search.why_no_winner())
    if UNPROMPTED.holds(winner.params):
        return Section.absent(_TITLE, "The best prompt's text is a fixed template, and has no learned vectors.")
    from pretune.inference.classifier import matching_backbone
    from pretune.inference.loaded import nearest_words
    from pretune.model.prompt import Prompt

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
