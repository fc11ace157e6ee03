"""What was searched, and how far the search has come."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import PurePath

from pretune.backbone.names import LOCAL
from pretune.config.keys import apart_from
from pretune.config.space import Choice, Range
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.errors import some
from pretune.kinds import spell
from pretune.report.page.blocks import Paragraph, Section, Table
from pretune.report.runs import ruled_out_remarks, state_of, states_text
from pretune.report.sheets import Cell, Sheet
from pretune.report.spaces import documents, is_edited, whole_space
from pretune.store.following import space_changes
from pretune.store.run import label


def facts(search: Search) -> dict[str, str]:
    """Return the lines under the title. They name folders without their paths."""
    settings, choice = search.settings, whole_space(search).searched.get("backbone")
    backbones = [*map(str, choice.values)] if isinstance(choice, Choice) else [settings.backbone]
    return {
        "Data": some([PurePath(source).name for source in settings.sources], 12),
        "Backbones" if backbones[1:] else "Backbone": ", ".join(map(_without_path, backbones)),
        "Shots": ", ".join(dict.fromkeys(str(draw.shots) for draw in settings.draws)),
        "Trials": states_text(search),
    }


def _without_path(backbone: str) -> str:
    return PurePath(backbone.removeprefix(LOCAL)).name if backbone.startswith(LOCAL) else backbone


def glossary(search: Search) -> str:
    if search.on_all_classes:
        return "Balanced accuracy is the mean of the classes' recalls, so a small class counts as much as a large one."
    return (
        "Base is accuracy on the classes that were trained on, New on the others, and H is their harmonic mean. "
        "All is accuracy with all the class names competing."
    )


def unfinished(search: Search) -> str | None:
    lack = what_is_lacking(search)
    return lack and f"This search is unfinished: {lack}. If it is not running, the same search command resumes it."


def failures(search: Search) -> Iterator[Paragraph]:
    if failed := [run for run in search.current if state_of(run) == "failed"]:
        count = f"{len(failed):,} runs failed, among them" if failed[1:] else "One run failed,"
        yield Paragraph(f"{count} {label(failed[0])}: {failed[0].error or 'no cause was recorded.'}", "quiet")
    for remark in ruled_out_remarks(search):
        yield Paragraph(remark, "quiet")


def version_sections(search: Search) -> Iterator[Section]:
    """Only a space that was edited has one."""
    if not is_edited(search):
        return
    parameters = documents(search)
    first = [f"{name} is {json.dumps(value, ensure_ascii=False)}" for name, value in parameters[0].items()]
    changes = [first, *(space_changes(old, new) for old, new in pairwise(parameters))]
    trials = Counter(run.space for run in search.runs if run.role == "trial")
    rows: list[list[Cell]] = [
        [number, _utc(version.began), trials[number], "; ".join(changes[number - 1])]
        for number, version in enumerate(search.manifest.spaces, 1)
    ]
    sheet = Sheet(["Version", "Began (UTC)", "Trials", "Parameters"], rows)
    caption = "Each later version is given by what it changed. The trials of all of them compete."
    yield Section("Versions of the space", [Table(sheet, caption)], {"space-versions": sheet})


def _utc(seconds: float) -> str | None:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}" if seconds else None


def settings_section(search: Search) -> Section:
    space, manifest = search.space, search.manifest
    rows: list[list[Cell]] = []
    settings = apart_from(manifest.parameters, manifest.shaping_settings | manifest.settings)
    for key, value in (settings | manifest.parameters).items():
        if isinstance(dimension := space.searched.get(key), Range):
            scale = ", log scale" if dimension.log else ""
            rows.append([key, f"{dimension.low:g} to {dimension.high:g}{scale}", "searched"])
        elif isinstance(dimension, Choice):
            rows.append([key, ", ".join(map(spell, dimension.values)), "searched"])
        elif value is not None:
            rows.append([key, spell(value), "fixed" if key in space.fixed else "setting"])
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return Section("Settings", [Table(Sheet(["Key", "Value", "Kind"], rows), versions, limit=len(rows))], {}, "folded")
