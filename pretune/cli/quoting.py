"""Spelling an argument in a command that is printed for the user to paste."""

import re
import shlex
import sys


def quoted(argument: str) -> str:
    """cmd.exe knows no single quotes. Double ones serve both it and PowerShell."""
    if sys.platform != "win32":
        return shlex.quote(argument)
    is_plain = re.fullmatch(r"[\w./:\\-]+", argument)
    return argument if is_plain else f'"{argument}"'
