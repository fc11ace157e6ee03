"""What pretune does otherwise on Windows and macOS, as far as stand-ins can show it."""

import io
import signal
import sys
from enum import IntEnum
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from pretune import paths
from pretune.cli import flags
from pretune.cluster.jobs import JobSubmission
from pretune.config.request import load_definition
from pretune.process import deferred_interrupts

WINDOWS = SimpleNamespace(platform="win32")


@pytest.mark.parametrize(
    ("platform", "argument", "expected"),
    [
        ("win32", r"C:\runs\my-search", r"C:\runs\my-search"),
        ("win32", r"C:\Users\Ann O'Neil\runs", '"C:\\Users\\Ann O\'Neil\\runs"'),
        ("win32", "http://host/?a&b", '"http://host/?a&b"'),
        ("darwin", "my runs", "'my runs'"),
    ],
)
def test_a_printed_argument_suits_the_systems_shell(monkeypatch, platform, argument, expected):
    monkeypatch.setattr(flags, "sys", SimpleNamespace(platform=platform))
    assert flags.quoted(argument) == expected


def test_a_job_from_windows_names_its_folders_as_the_head_does():
    submission = JobSubmission.of(load_definition("pre", {}, here=False), PureWindowsPath("/shared/mine"), None, [])
    assert submission.command.endswith(" --out=/shared/mine")


def test_a_laptop_does_not_resolve_the_heads_paths(tmp_path, monkeypatch):
    (tmp_path / "home").symlink_to(tmp_path / "volume")
    monkeypatch.setattr("pretune.config.request.sys", SimpleNamespace(platform="darwin"))
    definition = load_definition("pre", {"data": f"{tmp_path}/home/images"}, here=False)
    assert definition.settings.sources[0] == f"{tmp_path}/home/images"


@pytest.mark.parametrize(("refusals", "content"), [(2, b"new"), (100, b"old")])
def test_windows_waits_a_while_for_a_reader_of_the_file_to_replace(tmp_path, monkeypatch, refusals, content):
    file, pauses, rename = tmp_path / "record.json", [], Path.replace
    file.write_bytes(b"old")

    def refuse_at_first(path, target):
        if len(pauses) < refusals:
            raise PermissionError
        return rename(path, target)

    monkeypatch.setattr(paths, "sys", WINDOWS)
    monkeypatch.setattr(paths, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(Path, "replace", refuse_at_first)
    if content == b"new":
        paths.write_atomically(file, b"new")
    else:
        with pytest.raises(PermissionError):
            paths.write_atomically(file, b"new")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {file: content}


def test_interrupts_are_held_where_some_signals_cannot_have_a_handler(monkeypatch):
    members = {each.name: each.value for each in signal.Signals} | {"CTRL_C_EVENT": 0}
    monkeypatch.setattr(signal, "Signals", IntEnum("Signals", members))
    reached = []

    def interrupted():
        with deferred_interrupts():
            signal.raise_signal(signal.SIGINT)
            reached.append("the end")

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert reached == ["the end"]


@pytest.mark.parametrize(("platform", "expected"), [("win32", "±猫".encode()), ("linux", b"\xb1\\u732b")])
def test_any_name_can_be_printed_under_a_narrow_code_page(cli, monkeypatch, platform, expected):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("pretune.cli.sys", SimpleNamespace(platform=platform, stdout=stdout, stderr=sys.stderr))
    cli("--version")
    stdout.write("±猫")
    assert stdout.buffer.getvalue() == expected
