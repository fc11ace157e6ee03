"""The cache under several processes, and as users see it."""

import json
import subprocess
import sys

import pytest

from pretune.cache import cache_files, open_cache

FILL = """
import sys
from pretune.cache import open_cache

with open_cache("features-v1-test", "a test") as cache:
    for batch in range(int(sys.argv[1])):
        cache.add((b"%d" % key, b"%d," % key * 2000) for key in range(batch * 50, batch * 50 + 50))
        print(batch, flush=True)
"""


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))


def fill(batches):
    return subprocess.Popen([sys.executable, "-c", FILL, str(batches)], stdout=subprocess.PIPE)


def whole_entries():
    [file] = cache_files()
    with open_cache("features-v1-test", "a test") as cache:
        assert all(cache.get(b"%d" % key) == b"%d," % key * 2000 for key in range(file.entries))
    return file.entries


def test_processes_fill_it_at_once():
    writers = [fill(30) for _ in range(3)]
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0, 0]
    assert whole_entries() == 30 * 50


@pytest.mark.parametrize("batches", [1, 4, 9])
def test_a_killed_process_leaves_whole_batches(batches):
    with fill(10_000) as writer:
        for _ in range(batches):
            writer.stdout.readline()
        writer.kill()
    assert whole_entries() >= batches * 50
    assert whole_entries() % 50 == 0


def test_users_see_it_and_clear_it_and_lose_no_other_file(cli, clip, make_task, tmp_path):
    make_task(clip)
    for name in ("mine.sqlite", "features-v1-damaged.sqlite"):
        (tmp_path / "cache" / name).write_text("not a database" * 100)
    listed = {file["holds"]: file["entries"] for file in json.loads(cli("cache", "--json").stdout)}
    assert listed == {
        f"float32 features from {clip.identity.name}": 120,
        "checks of image files": 120,
        "sketches of images, for finding near-copies": 121,
        "nothing usable: file is not a database": None,
    }
    assert "checks of image files" in cli("cache").stdout
    done = cli("cache", "--clear")
    assert done.stdout.startswith("Cleared")
    assert "features-v1-damaged.sqlite stays" in done.stderr
    assert sorted(path.name for path in (tmp_path / "cache").iterdir()) == ["features-v1-damaged.sqlite", "mine.sqlite"]
