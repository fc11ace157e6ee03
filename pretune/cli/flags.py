"""The flags that several verbs share."""

import csv
import re
import shlex
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE
from pretune.cluster.connecting import host_and_port
from pretune.config.definition import Descriptions
from pretune.config.keys import as_setting
from pretune.config.settings import DATA, DEFAULTS, SETTINGS
from pretune.errors import InputError
from pretune.inference.predictions import USUAL_FALSE_ALARMS
from pretune.parts.core.registry import Registry
from pretune.paths import user_path
from pretune.tracking.store import TRACKING_VARIABLE, folder_uri, named_uri, shown_uri

DATA_HELP = f"The labelled images: {DATA}."
SPACE_HELP = "A search file, or the name of one that comes with pretune, such as encoders or classifier."
_FROM_FILE = "By default it is what the search file says, or else"


def set_help(keys: Collection[str]) -> str:
    """Return the help of a `--set` that takes only some keys. A group, such as `columns`, stands for its members."""
    members = {key: [each for each in SETTINGS if each.startswith(f"{key}.")] for key in keys}
    listed = ", ".join(name for key in keys for name in members[key] or [key])
    return f"Set one of {listed}. Repeat it for more. 'pretune check KEY' gives a key's meaning and default."


PromptArgument = Annotated[
    str,
    Argument(
        metavar="PROMPT", help="A prompt file, a run's folder, or a search's folder, which stands for its best prompt."
    ),
]
MovedBackboneFlag = Annotated[
    str | None,
    Option(
        "--backbone",
        metavar="B",
        help="Where to find the prompt's own model, if it has moved or has another name. A model with "
        "other weights is refused. By default the recorded name is used.",
    ),
]
SpaceFlag = Annotated[
    str | None,
    Option("--space", metavar="FILE", help=f"{SPACE_HELP} By default the search that --out holds goes on."),
]
DataFlag = Annotated[str | None, Option("--data", metavar="D", help=f"{DATA_HELP} {_FROM_FILE} {DEFAULTS['data']}.")]
DataListFlag = Annotated[
    list[str] | None,
    Option(
        "--data", metavar="D", help=f"{DATA_HELP} Repeat it for several data sets. {_FROM_FILE} {DEFAULTS['data']}."
    ),
]
UnlabelledFlag = Annotated[
    str | None,
    Option(
        "--unlabelled",
        metavar="FOLDER",
        help=f"Images without labels, which are learned from where validation shows a gain. {_FROM_FILE} none.",
    ),
]
BackboneFlag = Annotated[
    str | None,
    Option("--backbone", metavar="B", help=f"The frozen model: {BACKBONE_NAME}. {_FROM_FILE} {DEFAULT_BACKBONE}."),
]
TrialsFlag = Annotated[
    int | None,
    Option(
        "--trials",
        metavar="N",
        help="The number of trials in all. Give a higher number to extend a search that has ended. "
        f"{_FROM_FILE} {DEFAULTS['trials']}.",
    ),
]
TimeFlag = Annotated[
    str | None,
    Option(
        "--time",
        metavar="T",
        help="About how long to search in all, such as 10m. Give a longer time to extend a search that has ended. By "
        "default the number of trials decides.",
    ),
]
OutFlag = Annotated[
    Path | None,
    Option("--out", metavar="DIR", help="The folder to write the results to. By default it is a folder under runs/."),
]
SetFlag = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a setting or a parameter, whatever the search file says. Repeat it for more. 'pretune check "
        "KEY' gives a key's meaning and default.",
    ),
]
TrackingFlag = Annotated[
    str | None,
    Option(
        "--tracking-uri",
        metavar="URI",
        callback=named_uri,
        help=f"The MLflow server or database, as http://HOST:PORT or sqlite:///FILE. By default it is what "
        f"{TRACKING_VARIABLE} or MLFLOW_TRACKING_URI says. Without any, a search uses the mlflow.db in its own folder, "
        "and train logs nothing.",
    ),
]
ExperimentFlag = Annotated[
    str | None,
    Option(
        "--experiment",
        metavar="NAME",
        help="The experiment on that server. By default it is the search's own, or what MLFLOW_EXPERIMENT_NAME says, "
        "or pretune.",
    ),
]
AddressFlag = Annotated[
    str | None,
    Option(
        "--address",
        metavar="RAY",
        help="Join a running Ray cluster from one of its nodes, as HOST:PORT or auto. By default pretune starts "
        "its own Ray on this machine.",
    ),
]
PluginFlag = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="FILE",
        help="A Python file to run, which defines a fusion or a head that the prompt uses. Repeat it for more. "
        "By default no plugin is run.",
    ),
]
DescriptionsFlag = Annotated[
    str | None,
    Option(
        "--descriptions",
        metavar="FILE",
        help="A YAML or JSON file of sentences about the classes. They add to or replace the descriptions that "
        "the prompt holds. By default only those are used.",
    ),
]
FalseAlarmsFlag = Annotated[
    float | None,
    Option(
        "--false-alarms",
        metavar="SHARE",
        help="The share of images of a classifier's own classes that may wrongly be called unknown. By default "
        f"it is {USUAL_FALSE_ALARMS}.",
    ),
]
DeviceFlag = Annotated[
    str | None,
    Option(
        "--device",
        metavar="auto|cpu|cuda",
        help="What to compute on. The default is auto, which takes a GPU if torch can use one.",
    ),
]
AllImagesFlag = Annotated[
    bool, Option("--all-images", help="Score every image of the data. By default only the test split is scored.")
]
JsonFlag = Annotated[
    bool, Option("--json", help="Print the result as one JSON document. By default it is printed as text.")
]


def overrides(assignments: list[str] | None, **flags: object) -> dict[str, object]:
    """Merge `--set` with the flags that stand for settings. The last word on a key counts, and a flag's is last."""
    merged: dict[str, object] = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set needs KEY=VALUE, as in --set lr=0.02, but got '{assignment}'.")
        merged[key.strip()] = value
    return merged | {as_setting(key): value for key, value in flags.items() if value is not None}


def check_places(out: Path, address: str | None, tracking_uri: str | None) -> None:
    """Refuse what is misspelled before the seconds of importing torch, and without contacting anything."""
    shown_uri(tracking_uri or folder_uri(user_path(out)))
    if address:
        host_and_port(address)


def registry_with(plugins: list[str] | None) -> Registry:
    return Registry.of_files([*map(user_path, dict.fromkeys(plugins or []))])


def descriptions_in(path: str | None) -> Descriptions | None:
    return Descriptions.read(user_path(path)) if path else None


def class_list(typed: list[str] | None) -> list[str] | None:
    """Read each `--classes` as CSV, so that a name may hold a comma."""
    rows = csv.reader("\n".join(typed or []).splitlines(), skipinitialspace=True)
    return None if typed is None else [name for row in rows for name in row]


def quoted(argument: str) -> str:
    """cmd.exe knows no single quotes. Double ones serve both it and PowerShell."""
    if sys.platform != "win32":
        return shlex.quote(argument)
    is_plain = re.fullmatch(r"[\w./:\\-]+", argument)
    return argument if is_plain else f'"{argument}"'
