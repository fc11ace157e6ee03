"""`pretune import`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from pretune.backbone.names import DEFAULT_BACKBONE
from pretune.cli import flags
from pretune.importing.request import KEYS, METHODS, read_request
from pretune.training.history import PROMPT_FILE


def import_checkpoint(
    checkpoint: Annotated[
        str, Argument(metavar="CHECKPOINT", help="A model.pth.tar-N or model-best.pth.tar, or a training run's folder.")
    ],
    out: Annotated[str, Option(metavar="FILE", help="The prompt file to write. It must not exist.")] = PROMPT_FILE,
    backbone: Annotated[str, Option(metavar="B", help="The model that it was trained on.")] = DEFAULT_BACKBONE,
    method: Annotated[
        str | None, Option(metavar="M", help=f"One of {', '.join(METHODS)}. By default the keys decide.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="D", help="The data that it was trained on, for the names and the base half.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B,C", help='The names that it was trained on. Quote commas: "a, b",c')
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help=f"One of {', '.join(KEYS)}. Repeat for more.")
    ] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Turn a checkpoint of CoOp, PRE, MaPLe or a related method into a prompt file."""
    names = flags.class_list(classes)
    request = read_request(flags.overrides(assignments), backbone=backbone, method=method, data=data, names=names)
    from pretune.cli.display import display
    from pretune.importing.conversion import import_prompt
    from pretune.runs.naming import settings_text

    with display([]) as observer:
        result = import_prompt(checkpoint, out, request, observer)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(f"Checkpoint: {result.checkpoint}" + (f" (epoch {result.epoch})" if result.epoch else ""))
        print(f"Backbone:   {result.backbone}")
        print(f"Settings:   {settings_text(result.params, result.params)}")
        print(f"Classes:    {len(result.classes['base'])} base, {len(result.classes['new'])} new")
        print(f"Prompt:     {result.prompt}")
