"""`pretune import`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from pretune.backbone.names import DEFAULT_BACKBONE
from pretune.cli import flags
from pretune.importing.request import KEYS, METHODS, read_request
from pretune.results import PROMPT_FILE


def import_checkpoint(
    checkpoint: Annotated[
        str,
        Argument(
            metavar="CHECKPOINT",
            help="A model.pth.tar-N or model-best.pth.tar, the folder whose text file 'checkpoint' names one, or "
            "the parent of that folder.",
        ),
    ],
    out: Annotated[
        str, Option(metavar="FILE", help="The prompt file to write. An existing file is never overwritten.")
    ] = PROMPT_FILE,
    backbone: Annotated[
        str,
        Option(
            metavar="B",
            help="The model that the checkpoint was trained on. It is refused unless its token embeddings are those "
            "in the checkpoint.",
        ),
    ] = DEFAULT_BACKBONE,
    method: Annotated[
        str | None,
        Option(
            metavar="M",
            help=f"One of {', '.join(METHODS)}. By default the checkpoint's keys decide. "
            "Give it for ProGrad, whose keys are those of CoOp, and always for PRE.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="D",
            help="The data that the checkpoint was trained on. Its class names are stored, the first half of them "
            "as the base classes. By default no names are stored.",
        ),
    ] = None,
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="A,B,C",
            help="The class names that the checkpoint was trained on, which are all stored as base classes. Put a "
            "name with a comma in double quotes. By default no names are stored.",
        ),
    ] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=flags.set_help(KEYS))] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Turn a checkpoint of CoOp or a related method into a prompt.

    A checkpoint does not record its backbone, its class position or PRE's residual flag. What the import assumed is
    printed on standard error. A wrong class_position or residual cannot be detected, and gives other predictions.

    With --set, class_position is end by default, and may be middle or front for CoOp, ProGrad, KgCoOp and PRE. The key
    residual is for PRE only, is true by default, and says whether the context was added to the encoder's output. The
    key init is the phrase that the context started from, and is by default read from the checkpoint. The other keys say
    how to read --data.

    Without --data or --classes, the prompt holds no class names. Then predict needs --classes and cannot tell which
    classes were trained on, and evaluate counts every class as new unless you set base_classes. If the base names that
    you give differ from those that the checkpoint was trained on, a note says so.

    \b
    Examples:
      pretune import output/eurosat/seed1 --data eurosat --out maple.safetensors
      pretune import model.pth.tar-50 --backbone RN50:openai --classes cat,dog --set class_position=middle
    """
    names = flags.class_list(classes)
    request = read_request(flags.overrides(assignments), backbone=backbone, method=method, data=data, names=names)
    from pretune.cli.display import display
    from pretune.importing.conversion import import_prompt
    from pretune.store.run import settings_text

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
