"""The manual: its walkthroughs, run word for word on the tiny model, and its links."""

import csv
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?ms)(?:Save\sthis\sas\s`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```")


def run(line, cli, smaller, folder):
    program, *arguments = shlex.split(line)
    if program == "python3":  # the installation
        return ""
    if program == "python":
        command = [sys.executable, *(file for each in arguments for file in sorted(folder.glob(each)))]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert program == "pretune"
    if arguments[0] == "label":  # The page has tests of its own. Here each file's name gives its class.
        asked = csv.DictReader(cli(*arguments, *smaller, "--next", 60).stdout.splitlines())
        rows = [f"{row['path']},{Path(row['path']).stem.split('_')[0]},{row['picked']}" for row in asked]
        (folder / "photos-labels.csv").write_text("\n".join(["path,label,picked", *rows]))
        return ""
    done = cli(*arguments, *(smaller if "--space" in arguments else []))
    return done.stderr + done.stdout


@pytest.mark.usefixtures("in_process", "without_onednn", "rough_probe")
@pytest.mark.parametrize("name", ["classifier", "research"])
def test_a_walkthrough_runs_and_prints_and_writes_what_it_says(name, cli, clip_name, tmp_path):
    for label, kind in enumerate(["glass", "metal", "paper"]):
        for number in range(25):
            tiny.write_picture(tmp_path / f"photos/{kind}_{number}.png", label)
    tiny.write_picture(tmp_path / "new_photos/bottle.jpg")
    for seed, data in enumerate(("dtd", "eurosat", "caltech") if name == "research" else ()):
        tiny.write_images(tmp_path / "sets" / data, tiny.TEN_CLASSES[:8], seed)
    smaller = ["--backbone", clip_name]
    if name == "research":  # TCP prompts the ninth layer
        smaller = ["--backbone", tiny.write_open_clip(tmp_path / "clip", text={"layers": 9}), "--set", "epochs=2"]
    page, printed = (ROOT / f"docs/walkthrough-{name}.md").read_text("utf-8"), ""
    for block in BLOCK.finditer(page):
        if block["file"]:
            (tmp_path / block["file"]).write_text(block["text"])
        elif block["language"] == "sh":
            printed = "".join(run(line, cli, smaller, tmp_path) for line in block["text"].splitlines())
        elif block["language"] == "text":
            first = block["text"].splitlines()[0]
            shown = [first] if first.startswith("Runs, counted") else re.findall(r"[A-Za-z]{3,}", first)
            assert re.search(".*".join(shown), printed), printed
    written = re.findall(r"`(my_\w+/[\w./-]+)`", page)
    assert written
    assert [path for path in written if not (tmp_path / path).exists()] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8")))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@pytest.mark.parametrize(
    ("index", "folder"),
    [("README.md", "docs"), ("docs/index.md", "docs"), ("docs/reference/index.md", "docs/reference")],
)
def test_an_index_leads_to_every_page(index, folder):
    listed = {target for target, _ in links(ROOT / index)}
    assert [page.name for page in (ROOT / folder).glob("*.md") if page not in listed] == ["index.md"]
