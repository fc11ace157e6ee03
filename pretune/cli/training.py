"""The commands that train or check a definition: `search`, `train`, `check` and `reproduce`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import yaml
from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.flags import quoted
from pretune.cli.keys import explain_key
from pretune.config.definition import Definition
from pretune.config.request import load_definition
from pretune.data.benchmarks import BENCHMARKS
from pretune.data.sources import find_source
from pretune.errors import InputError
from pretune.formatting import all_class_text, score_text
from pretune.parts.presets import PRESETS
from pretune.paths import user_path
from pretune.published.tables import TABLES
from pretune.store.run import settings_text

if TYPE_CHECKING:
    from pretune.decision.tally import Tally
    from pretune.search.views import SearchResult


def search(
    space: flags.SpaceFlag = None,
    data: flags.DataListFlag = None,
    unlabelled: flags.UnlabelledFlag = None,
    backbone: flags.BackboneFlag = None,
    trials: flags.TrialsFlag = None,
    time: flags.TimeFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    address: flags.AddressFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    experiment: flags.ExperimentFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Search for the best prompt.

    Running the same command again resumes the search, and so does --out alone. A search's folder as --space repeats
    that search in a new --out.

    \b
    Examples:
      pretune search --space classifier --data photos --out runs/my_classifier
      pretune search --space encoders --data photos --trials 40 --set shots=8
      pretune search --space best --data photos --time 10m
      pretune search --out runs/my_classifier --trials 12
    """
    from pretune.search.resolving import resolve

    overrides = flags.overrides(
        assignments,
        experiment=experiment,
        data=data,
        unlabelled=unlabelled,
        backbone=backbone,
        device=device,
        trials=trials,
        time=time,
    )
    definition, out = resolve(space, overrides, out)
    flags.check_places(out, address, tracking_uri)
    from pretune.cli.display import display, plain_console
    from pretune.decision.search import Search
    from pretune.report.leaderboard import summary
    from pretune.search import driver

    try:
        with display(definition.notes) as observer:
            result = driver.search(definition, out, tracking_uri, observer, address)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are saved, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None

    console = plain_console(sys.stderr if as_json else sys.stdout)
    stored = Search.open(Path(result.out))
    console.print("", *summary(stored), sep="")
    console.print("", *_next_steps(result, definition, named_store=bool(tracking_uri)), sep="\n", soft_wrap=True)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    ended = result.trials or (result.candidates if result.finished else [])
    if ended and all(trial.state != "complete" for trial in ended):
        cause = next((f" The first cause: {trial.error}" for trial in ended if trial.error), "")
        print(f"Error: no trial completed.{cause} Tracebacks, if any, are in {result.out}/ray.log", file=sys.stderr)
        raise typer.Exit(1)


def _next_steps(result: "SearchResult", definition: Definition, *, named_store: bool) -> Iterator[str]:
    folder, settings = quoted(_near(result.out)), definition.settings
    store = f" --tracking-uri {quoted(result.tracking_uri)}" if named_store else ""
    unconfirmed = result.verdict and (not result.verdict.confirmed or result.verdict.unconfirmed_leaders)
    if not result.finished and result.trials and all(trial.error for trial in result.trials):
        yield "The search stopped early, since every trial failed."
    elif not result.finished:
        yield "The time limit was reached. The same command goes on from here."
    elif unconfirmed and not (
        settings.confirm or settings.seeds or settings.validation.makes_classifier or settings.members > 1
    ):
        yield "To rerun the leaders on fresh seeds, add --set confirm=true to the same command."
    if (winner := result.winner) and winner.prompt:
        yield f"Best prompt: {_near(winner.prompt)}"
        if not winner.balanced:
            yield "It was trained on the base classes alone. export --refit trains it on all."
        yield f"Classify images: pretune predict {folder} IMAGES"
    for ensemble in (each for each in result.ensembles if each != winner and each.prompt):
        yield f"The ensemble of its seeds: {_near(ensemble.prompt or '')}"
    if settings.rows:
        yield f"Export a row's prompt: pretune export {folder} --row NAME"
    if result.classifier and (suspected := result.classifier.suspected_labels):
        yield f"Images with a likelier label than their own: {suspected:,}. The report shows them."
    yield f"Write a report: pretune report {folder}{store}"
    yield f"Compare the runs: pretune ui {folder}{store}"


def _near(path: str) -> str:
    """Shorten a path under the working folder."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path


def train(
    method: Annotated[
        str | None,
        Option(metavar="M", help=f"One of {', '.join(PRESETS)}. By default it is what --config says, or else pre."),
    ] = None,
    config: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A search file with one value for each parameter, such as the config.yaml of an export. By default "
            "no file is read.",
        ),
    ] = None,
    data: flags.DataFlag = None,
    unlabelled: flags.UnlabelledFlag = None,
    backbone: flags.BackboneFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    experiment: flags.ExperimentFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Train one configuration, without a search.

    It needs no Ray, and is logged to MLflow only if you give --tracking-uri.

    \b
    Examples:
      pretune train --method coop --data photos --set epochs=20
      pretune train --config runs/my_search/export/config.yaml
    """
    definition = load_definition(
        config,
        flags.overrides(
            assignments,
            experiment=experiment,
            method=method,
            data=data,
            unlabelled=unlabelled,
            backbone=backbone,
            device=device,
        ),
        searching=False,
    )
    from pretune.cli.display import display
    from pretune.search import driver

    with display(definition.notes) as observer:
        result = driver.train(definition, out, tracking_uri, observer)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    print(f"Settings:   {settings_text(result.params, result.params)}")
    if result.chosen:
        print(f"Chosen:     {settings_text(result.params | result.chosen, result.chosen)}")
    print(f"Trained:    {result.trainable_parameters:,} parameters")
    if result.cost:
        print(f"An image:   {result.cost.flops / 1e9:.3g} GFLOPs, {result.cost.milliseconds:.0f} ms")
    balanced = result.balanced
    print(f"Validation: {all_class_text(result.val.base, balanced.val) if balanced else score_text(result.val)}")
    print(f"Test:       {all_class_text(result.test.base, balanced.test) if balanced else score_text(result.test)}")
    print(f"Prompt:     {result.prompt}")
    for remark in result.provenance.remarks() if result.provenance else ():
        print(remark)


def check(
    key: Annotated[
        str | None,
        Argument(metavar="[KEY]", help="A setting or a parameter to explain. By default the search is checked."),
    ] = None,
    space: Annotated[
        str | None,
        Option(metavar="FILE", help=f"{flags.SPACE_HELP} By default it is the search that --out holds."),
    ] = None,
    data: flags.DataListFlag = None,
    unlabelled: flags.UnlabelledFlag = None,
    backbone: flags.BackboneFlag = None,
    trials: flags.TrialsFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    address: flags.AddressFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    experiment: flags.ExperimentFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Check a search, or explain a setting or a parameter.

    Without a KEY, this reports every problem with a search. If there is none, it prints the search as a search file
    with every setting spelled out, and says how many runs would be kept, redone and new. It runs the search's plugins
    and trains nothing. It reads the data and loads the model only if the folder holds a search, or reuse names one.

    With a KEY, it says what that key means, its values and default, when it applies, which methods change it, and how
    to set it. Add --space to see its value in that search, or to ask about a parameter of that search's plugins.

    \b
    Examples:
      pretune check --space encoders --set lr=0.01
      pretune check lr
      pretune check bottleneck --space encoders
    """
    overrides = flags.overrides(
        assignments,
        experiment=experiment,
        data=data,
        unlabelled=unlabelled,
        backbone=backbone,
        device=device,
        trials=trials,
    )
    if key is not None:
        if out or address:
            raise InputError("--out and --address are no part of any key's value. Leave them out, or leave out KEY.")
        found = explain_key(key, load_definition(space, overrides, here=False) if space or overrides else None)
        print(json.dumps([*map(asdict, found)], indent=2) if as_json else "\n\n".join(map(str, found)))
        return
    if space is None and out is None:
        raise InputError("Give a search to check, as in --space encoders, or a key to explain, as in: pretune check lr")
    from pretune.search.resolving import resolve

    definition, out = resolve(space, overrides, out, in_storage=False)
    flags.check_places(out, address, tracking_uri)
    notes = list(definition.notes)
    for benchmark in filter(BENCHMARKS.__contains__, definition.settings.sources):
        try:
            find_source(benchmark)
        except InputError as error:
            notes.append(str(error))
    tally = _tally(definition, out)
    if definition.settings.storage:
        notes.append("The storage was not asked, so it may hold runs that are counted as new.")
    if as_json:
        print(json.dumps(definition.as_document(), indent=2))
    else:
        print(
            yaml.safe_dump(definition.as_document(), sort_keys=False, default_flow_style=None, allow_unicode=True),
            end="",
        )
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    print(tally, file=sys.stderr)
    print(f"Valid. The results would go to {out}", file=sys.stderr)


def _tally(definition: Definition, out: Path) -> "Tally":
    """Which runs can be kept or taken shows only from the data and the weights."""
    from pretune.search.resolving import fresh_tally
    from pretune.store.folder import SearchFolder

    if not (definition.settings.reuse or SearchFolder.latest(user_path(out)).manifest()):
        return fresh_tally(definition, out)
    from pretune.cli.display import display
    from pretune.search import driver

    with display([]) as observer:
        return driver.foresee(definition, out, observer)


def reproduce(
    table: Annotated[
        str | None,
        typer.Argument(metavar="TABLE", help=f"One of {', '.join(TABLES)}. By default the tables are only listed."),
    ] = None,
    data: flags.DataListFlag = None,
    backbone: flags.BackboneFlag = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="D",
            help="The data that cross-dataset or domain-shift scores its prompts on. Repeat it for more. By default "
            "it is the paper's.",
        ),
    ] = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    address: flags.AddressFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    experiment: flags.ExperimentFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run a paper's table, and print it beside the paper's figures.

    Each table has its own search file, which names the paper's data sets and backbone. The data sets are sought in the
    folder that the variable PRETUNE_DATA names. Running the same command again resumes.

    \b
    Examples:
      pretune reproduce
      pretune reproduce residual --data eurosat
    """
    if table is None:
        about = {name: f"{each.title} ({each.source})" for name, each in TABLES.items()}
        print(json.dumps(about) if as_json else "\n".join(f"{name:16}{text}" for name, text in about.items()))
        return
    from pretune.published.tables import TableRequest

    request = TableRequest.of(
        table,
        flags.overrides(assignments, experiment=experiment, data=data, backbone=backbone, device=device),
        targets,
        out,
    )
    flags.check_places(request.folder, address, tracking_uri)
    from pretune.cli.display import display, plain_console
    from pretune.published import reproduction
    from pretune.report.leaderboard import paper_tables
    from pretune.report.sheets import printable

    try:
        with display(request.definition.notes) as observer:
            result, scores = reproduction.reproduce(request, request.folder, tracking_uri, observer, address)
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None

    console = plain_console(sys.stderr if as_json else sys.stdout)
    console.print(f"\n{request.table.title} ({result.source})\n\n", *paper_tables(scores), sep="")
    lines = [] if result.comparable else ["NOT COMPARABLE with the published figures."]
    store = f" --tracking-uri {quoted(result.tracking_uri)}" if tracking_uri else ""
    report = f"For CSV, Markdown and LaTeX: pretune report {quoted(result.out)}{store}"
    console.print(*map(printable, [*lines, *result.remarks, "", report]), sep="\n", soft_wrap=True)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    if result.finished and not any(row.runs for row in result.rows if row.params["method"] != "zeroshot"):
        print(f"Error: no run completed. Tracebacks, if any, are in {result.out}/ray.log", file=sys.stderr)
        raise typer.Exit(1)
