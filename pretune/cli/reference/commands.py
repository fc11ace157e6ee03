"""The verbs, from the command line's own declarations."""

import textwrap
from collections.abc import Iterator

from typer.core import TyperArgument, TyperOption
from typer.main import get_group

from pretune.cli import app
from pretune.cli.reference.markdown import code, docstring, table
from pretune.importing import checkpoint, conversion, layouts, phrase

_DETAILS = {"import": [conversion, checkpoint, layouts, phrase]}


def commands() -> Iterator[str]:
    yield "`pretune COMMAND --help` prints the same for one command, and `pretune --version` prints the version."
    for name, command in get_group(app).commands.items():
        yield f"### pretune {name}"
        prose, _, examples = (command.help or "").partition("\b\n")
        yield prose.strip()
        _heading, _, lines = examples.partition("\n")
        yield f"```sh\n{textwrap.dedent(lines)}\n```"
        shown = (each for each in command.params if isinstance(each, TyperArgument | TyperOption) and not each.hidden)
        yield table(["Argument or flag", "Meaning"], ([code(_usage(each)), _meaning(each)] for each in shown))
        yield from map(docstring, _DETAILS.get(name, []))


def _usage(parameter: TyperArgument | TyperOption) -> str:
    flag = parameter.opts[0] if isinstance(parameter, TyperOption) else ""
    return f"{flag} {parameter.metavar or ''}".strip()


def _meaning(parameter: TyperArgument | TyperOption) -> str:
    sentences = [parameter.help or ""]
    if parameter.required:
        sentences.append("It is required.")
    elif parameter.default:
        sentences.append(f"The default is `{parameter.default}`.")
    if parameter.envvar:
        sentences.append(f"The variable `{parameter.envvar}` stands in for this flag.")
    return " ".join(sentences)
