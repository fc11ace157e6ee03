"""The driver killed, the MLflow server down, and the disk full. The same command then ends the search."""

import json
import re
import subprocess
import sys

import pytest
import soak
from processes import PRETUNE, Program
from services import MlflowServer, require_loopback_only

from pretune.cluster.connecting import local_ray

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def _isolated():
    require_loopback_only()


@pytest.fixture
def search(clip_name, images):
    command = [*PRETUNE, "search", "--space", "pre", "--data", images, "--backbone", clip_name, "--json"]
    return [*command, "--set", "views=2", "--set", "resources.cpu=1", "--set", "concurrency=1", "--set", "shared=true"]


def test_signals_at_any_stage_change_nothing(tmp_path):
    moments = [soak.ENCODING, *[(soak.TRIALS[0], 0.4)] * 2, soak.CONFIRMING]
    killed, _ = soak.exact_soak(tmp_path, moments, 1, trials=12, epochs=20)
    assert killed.signals == {"SIGKILL": 2, "SIGINT": 1, "SIGTERM": 1}


def test_a_kill_in_a_shared_pass_and_then_an_edit_lose_and_double_nothing(tmp_path):
    soak.shared_soak(tmp_path, [(soak.TRIALS[0], 0.1)], 1, trials=10, epochs=20, views=2)


SIGNALLED_START = """
import os, pathlib, signal, sys
from ray._private import worker
from pretune.cluster.connecting import local_ray

def connect(*args, real=worker.connect, **kwargs):
    sys.argv[1] == "before" and os.kill(os.getpid(), signal.SIGTERM)
    real(*args, **kwargs)
    sys.argv[1] == "after" and os.kill(os.getpid(), signal.SIGTERM)

worker.connect = connect
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with local_ray(pathlib.Path("ray.log")):
        pass
except KeyboardInterrupt:
    assert signal.alarm(0) == 0, "Something would abort a shutdown that took longer"
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    sys.exit(130)
"""


@pytest.mark.parametrize("moment", ["before", "after"])
def test_sigterm_while_ray_starts_is_an_interrupt_before_and_after_its_core_is_up(moment, tmp_path):
    with Program([sys.executable, "-c", SIGNALLED_START, moment], tmp_path / "log", cwd=tmp_path) as program:
        program.ends(130)


def test_a_ray_that_cannot_start_is_a_message(tmp_path, monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    with pytest.raises(ChildProcessError, match=r"could not start: .*timed out.*busy"), local_ray(tmp_path / "ray.log"):
        pass


def test_results_reach_a_server_that_was_down_for_all_of_a_search_or_for_part(search, tmp_path):
    server = MlflowServer(tmp_path, f"sqlite:///{tmp_path}/server.db", tmp_path / "artifacts")
    command = [*search, "--out", tmp_path / "out", "--tracking-uri", server.url, "--set", "epochs=30"]
    with Program([*command, "--trials", 2], tmp_path / "log") as without:
        assert json.loads(without.ends(0).stdout)["run_id"] is None
    assert "the same command sends them" in without.stderr

    with server.start() as first, Program([*command, "--trials", 12], tmp_path / "log") as partly:
        partly.awaits(lambda: re.search(r"trial 3 (complete|pruned)", partly.stderr))
        first.kill()
        partly.awaits(lambda: "The search goes on" in partly.stderr)
        [driver] = [each for each in partly.family() if each.pid == partly.process.pid]
        driver.suspend()
        with server.start():
            driver.resume()
            soak.audit(json.loads(partly.ends(0).stdout), 12)
    assert "the same command sends them" not in partly.stderr


def test_a_full_disk_is_named_and_loses_nothing(search, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=16m none "$0" && echo mounted && sleep 900',
        disk,
    ]
    with Program(mount, tmp_path / "mount") as holder:
        holder.awaits(lambda: holder.stdout)
        inside = ["nsenter", f"--mount=/proc/{holder.process.pid}/ns/mnt"]
        seen = tmp_path.joinpath("/proc", str(holder.process.pid), "root", *disk.parts[1:])
        command = [*inside, *search, "--out", disk / "out", "--trials", 8, "--set", "epochs=60"]
        with Program(command, tmp_path / "log") as first:
            first.awaits(lambda: re.search(r"trial 1 (complete|pruned)", first.stderr))
            subprocess.run(["dd", "if=/dev/zero", f"of={seen}/ballast", "bs=4k"], capture_output=True, check=False)
            assert f"The disk of {disk}" in first.ends(1).stderr
        assert "Traceback" not in first.stderr
        kept = soak.finished(seen / "out")
        (seen / "ballast").unlink()
        with Program(command, tmp_path / "log") as second:
            result = json.loads(second.ends(0).stdout)
        assert soak.finished(seen / "out").items() >= kept.items() != set()
        subprocess.run(["cp", "-r", seen / "out", disk], check=True)
    soak.audit(result, 8)
