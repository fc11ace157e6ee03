"""The top of the page: what was searched, how far it has come, and what is best and by how much."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import PurePath

from pretune.backbone.names import LOCAL
from pretune.config.keys import apart_from
from pretune.config.space import Choice, Range
from pretune.decision import wording
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.decision.verdict import EnsembleVerdict, Rivalry, Verdict
from pretune.errors import some
from pretune.kinds import spell
from pretune.report.evidence import Reruns, arms_caption, arms_sheet
from pretune.report.page.blocks import Block, Mark, Paragraph, Section, Strips, Table, TableName, Tone
from pretune.report.runs import (
    documents,
    is_edited,
    outside_remarks,
    ruled_out_remarks,
    ruled_out_standings,
    state_of,
    states_text,
    whole_space,
)
from pretune.report.sheets import Cell, Sheet, signed, standings_sheet
from pretune.store.following import space_changes
from pretune.store.guarding import is_in_use
from pretune.store.places import with_relative_paths
from pretune.store.run import Run, label, settings_text


def facts(search: Search) -> dict[str, str]:
    """Return the lines under the title. They name folders without their paths."""
    settings, choice = search.settings, whole_space(search).searched.get("backbone")
    backbones = [*map(str, choice.values)] if isinstance(choice, Choice) else [settings.backbone]
    return {
        "Data": some([PurePath(source).name for source in settings.sources], 12),
        "Backbones" if backbones[1:] else "Backbone": ", ".join(map(_without_path, backbones)),
        "Shots, at most": ", ".join(dict.fromkeys(str(draw.shots) for draw in settings.draws)),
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
    is_running = is_in_use(search.folder.path)
    way_on = "It was still running when this was written." if is_running else "The same search command resumes it."
    return lack and f"This search is unfinished: {lack}. {way_on}"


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
    space, manifest = search.space, with_relative_paths(search.manifest, search.folder.path)
    rows: list[list[Cell]] = []
    settings = apart_from(manifest.parameters, manifest.shaping_settings | manifest.settings)
    for key, value in (settings | manifest.parameters).items():
        if isinstance(dimension := space.searched.get(key), Range):
            scale = ", log scale" if dimension.log else ""
            rows.append([key, f"{dimension.low:g} to {dimension.high:g}{scale}", "searched"])
        elif isinstance(dimension, Choice):
            rows.append([key, ", ".join(map(spell, dimension.values)), "searched"])
        elif value is not None and key != "published":
            rows.append([key, spell(value), "fixed" if key in space.fixed else "setting"])
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return Section("Settings", [Table(Sheet(["Key", "Value", "Kind"], rows), versions, limit=len(rows))], {}, "folded")


def verdict_section(search: Search) -> Section:
    notice = unfinished(search)
    blocks: list[Block] = [Paragraph(notice, "notice")] if notice else []
    files: dict[TableName, Sheet] = {}
    reruns = Reruns(search)
    if verdict := search.verdict:
        ensembles = [*zip(search.ensembles, verdict.ensembles, strict=True)]
        blocks += [block for run, each in ensembles if each.is_winner for block in _ensemble(search, run, each)]
        blocks += [*_headline(search, verdict), *_winner(search, verdict)]
        if findings := " ".join(reruns.findings()):
            blocks.append(Paragraph(findings, "notice"))
        blocks.append(_differences(search, verdict))
        files = {"comparisons": _comparisons(verdict), "standings": standings_sheet(verdict, whole_space(search))}
        caption = f"Mean ± sd over seeds, {wording.seeds_text(verdict)}." if verdict.confirmed else "One run of each."
        strong = 0 if search.winner is search.single_winner else None
        blocks.append(Table(files["standings"], caption, strong=strong, limit=15))
        blocks += [block for run, each in ensembles if not each.is_winner for block in _ensemble(search, run, each)]
    elif not search.settings.rows:
        blocks.append(
            Paragraph(
                "There is no winner yet." if notice and search.settings.chooses else search.why_no_winner(), "lead"
            )
        )
    if reruns.uncounted:
        files["reruns"] = reruns.sheet()
        blocks.append(Table(files["reruns"], reruns.caption()))
    if search.settings.equal_budget:
        files["budget"] = arms_sheet(search)
        blocks.append(Paragraph("The budget that each one had", "lead"))
        blocks.append(Table(files["budget"], arms_caption(search)))
    blocks += [Paragraph(" ".join(wording.stamp(search)), "quiet"), *failures(search)]
    runs = wording.judged_runs(search) if verdict else ""
    return Section("Conditions" if search.settings.rows else "Verdict", blocks, files, runs=runs)


def _ensemble(search: Search, run: Run, ensemble: EnsembleVerdict) -> Iterator[Block]:
    verdict = search.verdict
    assert verdict
    yield Paragraph(wording.ensemble_headline(ensemble, verdict), "lead" if ensemble.is_winner else "heading")
    yield Paragraph(f"{wording.ensemble_facts(ensemble)} It is in {_files_of(run, search)}.")
    scores = standings_sheet(replace(verdict, standings=[ensemble.summary]), search.space)
    columns = [at for at, heading in enumerate(scores.headings) if heading.startswith("Test")]
    yield Table(Sheet([scores.headings[at] for at in columns], [[scores.rows[0][at] for at in columns]]), "")
    sentences: list[list[Cell]] = [[wording.comparison_text(each, verdict, ensemble)] for each in ensemble.comparisons]
    strips = Strips.around_zero([*map(_marks, ensemble.comparisons)])
    yield Table(Sheet(["The ensemble against single runs, in points"], sentences), "", strips)


def _files_of(run: Run, search: Search) -> str:
    paths = (search.folder.prompt_path(run, name) for name in run.datasets or [None])
    return ", ".join(path.relative_to(search.folder.path).as_posix() for path in paths if path)


def _differences(search: Search, verdict: Verdict) -> Table | Paragraph:
    if not verdict.comparisons:
        return Paragraph("No rival has ended yet, so there is nothing to compare it with.")
    is_classifier = search.settings.validation.makes_classifier
    caveats = wording.caveats(verdict, of_classifier=is_classifier, ruled_out=ruled_out_standings(search))
    sentences: list[list[Cell]] = [[wording.comparison_text(each, verdict)] for each in verdict.comparisons]
    split = "test" if verdict.compared_on == "test" else "validation"
    heading = f"Paired difference in {split} {wording.metric_name(verdict, verdict.compared_on)}, in points"
    strips = Strips.around_zero([*map(_marks, verdict.comparisons)])
    return Table(Sheet([heading], sentences), " ".join(caveats), strips)


def _headline(search: Search, verdict: Verdict) -> Iterator[Paragraph]:
    qualities, best_trial = search.qualities, search.best.number if search.best else None
    if not qualities:
        yield Paragraph(wording.headline(verdict), "lead" if search.winner is search.single_winner else "heading")
    for name, quality in qualities.items():
        if len(qualities) > 1:
            yield Paragraph(name, "heading")
        yield Paragraph(wording.classifier_headline(verdict.best.name, quality), "lead")
        yield Paragraph(" ".join(wording.classifier_facts(quality, verdict, best_trial)))


def _winner(search: Search, verdict: Verdict) -> Iterator[Paragraph]:
    best = verdict.best
    settings = settings_text(best.params, whole_space(search).searched)
    sentences = [f"Its settings: {settings}."] if settings else []
    sentences += outside_remarks(best.name, best.params, search)
    if winner := search.single_winner:
        files = _files_of(winner, search)
        sentences.append(
            f"The model is in {files}."
            if search.reviews
            else f"Best prompt on validation: {label(winner)}, in {files}."
        )
    if sentences:
        yield Paragraph(" ".join(sentences))


def _marks(comparison: Rivalry) -> list[Mark]:
    tone: Tone = "good" if comparison.difference > 0 else "bad"
    if comparison.within_noise:
        tone = "muted"
    dot = Mark("dot", comparison.difference, comparison.difference, tone)
    if comparison.low is None or comparison.high is None:
        return [dot]
    return [Mark("line", comparison.low, comparison.high, tone), dot]


def _comparisons(verdict: Verdict) -> Sheet:
    rows: list[list[Cell]] = [
        [
            verdict.best.name,
            each.rival,
            f"{verdict.compared_on} {wording.metric_name(verdict, verdict.compared_on)}",
            *(None if points is None else signed(points) for points in (each.difference, each.low, each.high)),
            "yes" if each.within_noise else "no",
            "yes" if verdict.confirmed else "no",
        ]
        for each in verdict.comparisons
    ]
    return Sheet(["Best", "Rival", "Score", "Difference", "Low", "High", "Within noise", "Several seeds"], rows)
