"""`pretune explain`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Option

from pretune.cli import flags


def explain(
    prompt: flags.PromptArgument,
    top: Annotated[int, Option(metavar="N", min=1, help="The number of words to print for each vector.")] = 5,
    backbone: flags.MovedBackboneFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Print the words nearest to each of a prompt's learned vectors.

    \b
    Example:
      pretune explain runs/my_search --top 3
    """
    from pretune.cli.display import display, plain_console
    from pretune.inference.backbone import matching_backbone
    from pretune.inference.locating import load_saved
    from pretune.inference.nearest import nearest_words
    from pretune.report.usage import word_table

    saved = load_saved(prompt)
    with display([]) as observer:
        vectors = nearest_words(saved.tensors["context"], matching_backbone(saved, backbone, observer).text, top)
    if as_json:
        print(json.dumps([[asdict(word) for word in words] for words in vectors], indent=2))
    elif vectors:
        plain_console(sys.stdout).print(word_table(vectors))
    else:
        print(f"This prompt has no learned vectors. It is the template '{saved.params['template']}'.")
