"""`pretune predict`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from pretune.cli import flags
from pretune.errors import InputError, some


def predict(
    prompt: flags.PromptArgument,
    images: Annotated[list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="Folders are read at any depth.")],
    classes: Annotated[
        list[str] | None,
        Option(metavar="A,B,C", help='Any names, by default its own. Quote commas: "a, b",c'),
    ] = None,
    descriptions: flags.DescriptionsFlag = None,
    backbone: flags.MovedBackboneFlag = None,
    plugins: flags.PluginFlag = None,
    skip_broken: Annotated[bool, Option("--skip-broken", help="Leave out images that cannot be read.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Classify images with a prompt."""
    if as_csv and as_json:
        raise InputError("--csv and --json are two forms of the same result. Give one of them.")
    from pretune.cli.display import display, plain_console
    from pretune.inference.classifier import Classifier, candidate_names
    from pretune.inference.inputs import find_pictures
    from pretune.inference.locating import load_saved
    from pretune.report.usage import prediction_table, write_prediction_csv

    saved, registry = load_saved(prompt), flags.registry_with(plugins)
    sentences = flags.descriptions_in(descriptions)
    names = candidate_names(saved, flags.class_list(classes))
    with display([]) as observer:
        pictures = find_pictures(images, observer, skip_broken=skip_broken)
        classifier = Classifier(saved, backbone, observer, registry=registry, descriptions=sentences)
        if untrained := [name for name in names if classifier.trained_on(name) is False]:
            observer.note(f"The prompt was never trained on {some(untrained, 10)}.")
        predictions = classifier.predict_files(pictures, names)
    by_image = {picture.example.name: each for picture, each in zip(pictures, predictions, strict=True)}
    if as_json:
        print(json.dumps([{"image": image, **asdict(each)} for image, each in by_image.items()], indent=2))
    elif as_csv:
        write_prediction_csv(by_image, names, sys.stdout)
    else:
        plain_console(sys.stdout).print(*prediction_table(by_image, untrained), sep="")
