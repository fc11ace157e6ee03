"""The command as a user runs it. Those tests that need one have a fresh process, which starts a Ray of its own."""

import contextlib
import ipaddress
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import yaml
from mlflow import MlflowClient
from typer.testing import CliRunner

PRETUNE = [sys.executable, "-m", "pretune"]


@pytest.fixture
def tiny_search(clip_name, images):
    return ["search", "--space", "pre", "--data", str(images), "--backbone", clip_name, "--set", "views=2"]


def assert_all_end(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def interrupt(arguments, folder):
    """Signal a search while it logs a trial, and check that it kept to loopback and ends cleanly."""
    process = psutil.Popen([*PRETUNE, *arguments], cwd=folder, stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if re.search(r"trial \d (complete|pruned)", line))
    process.suspend()
    family = [process, *process.children(recursive=True)]
    addresses = [
        end.ip for each in family for link in each.net_connections() for end in (link.laddr, link.raddr) if end
    ]
    commands = " ".join(" ".join(each.cmdline()) for each in family)
    process.send_signal(signal.SIGINT)
    process.resume()
    rest = process.communicate(timeout=120)[1].splitlines()
    assert [line for line in rest if not line.startswith("[")] == [
        "Interrupted. Finished trials are saved, and the same command resumes."
    ]
    assert process.returncode == 130
    assert_all_end(family)
    assert "raylet" in commands
    assert "dashboard.py" not in commands
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


@pytest.mark.faults
def test_a_search_survives_ctrl_c_and_opens_in_the_ui_after_a_move(cli, fresh_cli, tiny_search, tmp_path):
    arguments = [*tiny_search, "--trials", "6", "--set", "epochs=20", "--set", "shared=true"]
    interrupt(arguments, tmp_path)

    done = fresh_cli(*arguments, "--json")
    result = json.loads(done.stdout)
    assert [trial["number"] for trial in result["trials"]] == list(range(6))
    assert result["best"] in result["trials"]
    assert result["best"].keys() >= {"number", "state", "params", "epochs", "val", "test", "prompt", "run_id"}
    assert result["best"]["test"].keys() == {"base", "new", "h", "all"}
    assert result["tracking_uri"] == f"sqlite:///{result['out']}/mlflow.db"
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    progress = done.stderr.partition("Starting Ray\n")[2].partition("\n\n")[0].splitlines()
    assert progress
    assert all(re.match(r"\[\d/8 runs.*\] trial \d", line) for line in progress)
    assert "\x1b" not in done.stderr
    assert re.search(r"(?s)trial \d .*zero-shot .*pre defaults .*Best prompt: runs/.*pretune ui runs/", done.stderr)

    laptop = tmp_path / "laptop"
    laptop.mkdir()
    prompt = Path(result["best"]["prompt"]).read_bytes()
    (tmp_path / "runs").rename(laptop / "runs")
    server = psutil.Popen([*PRETUNE, "ui"], cwd=laptop, stdout=subprocess.PIPE, text=True)
    try:
        link = re.match(r"Open (http://127\.0\.0\.1:\d+/\w+)/#/experiments/", server.stdout.readline())
        artifact = f"{link[1]}/get-artifact?path=prompt.safetensors&run_uuid={result['best']['run_id']}"
        with urllib.request.urlopen(artifact, timeout=60) as response:
            assert response.read() == prompt
    finally:
        family = [server, *server.children(recursive=True)]
        server.terminate()
        server.stdout.close()
    assert_all_end(family)

    other = shutil.copytree(Path(__file__).parents[1] / "stored/search-v1", tmp_path / "other")
    store = f"sqlite:///{next(laptop.rglob('mlflow.db'))}"
    assert "does not hold the search in" in cli("ui", other, "--tracking-uri", store, status=2).stderr
    assert "There is no MLflow database at" in cli("ui", "--tracking-uri", "sqlite:///typo.db", status=2).stderr
    assert not (tmp_path / "typo.db").exists()


@pytest.fixture(scope="module")
def watched(clip_name, images, tmp_path_factory):
    """One search on a terminal, under strace if there is one. Its baselines complete, and its trial diverges."""
    folder = tmp_path_factory.mktemp("a-temporary-folder-with-a-long-name")
    trace = ["strace", "--follow-forks", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", "calls"]
    command = [*(trace if shutil.which("strace") else []), *PRETUNE, "search", "--space", "pre", "--trials", "1"]
    command += ["--data", images, "--backbone", clip_name, "--set=views=1", "--set=epochs=6", "--set=lr=[1e30]"]
    # A long temporary folder, as batch schedulers set, is too long for Ray's sockets.
    environment = {"TERM": "xterm", "COLUMNS": "120", "PRETUNE_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            screen += piece
    return SimpleNamespace(status=process.wait(), screen=screen, calls=folder / "calls")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_from_start_to_end_no_process_of_a_search_calls_another_host(watched):
    assert b"Compare the runs" in watched.screen
    calls = watched.calls.read_text(errors="replace")
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
    assert addresses
    assert [address for address in addresses if not ipaddress.ip_address(address).is_loopback] == []
    assert "htons(53)" not in calls


def test_a_terminal_gets_a_live_table_and_a_search_without_a_winner_fails(watched):
    assert watched.status == 1
    assert b"\x1b[2K" in watched.screen
    text = re.sub(r"\x1b\[[\d;?]*\w", "", watched.screen.decode())
    assert re.search(r"(?s)Encoding images: .*Run +State +Epoch +Loss +Val H.*zero-shot +running.*\d/3 runs", text)
    assert "Trial 0 failed. Training diverged" in text


def test_train_needs_neither_ray_optuna_nor_mlflow(clip_name, tmp_path, monkeypatch):
    """pretune is imported afresh, where importing any of those fails."""
    arguments = ["train", "--backbone", clip_name, "--data", "digits", "--set", "epochs=2", "--out", str(tmp_path)]
    with monkeypatch.context() as patch:
        for name in [*sys.modules, "ray", "optuna", "mlflow"]:
            if name.partition(".")[0] in ("ray", "optuna", "mlflow"):
                patch.setitem(sys.modules, name, None)
            elif name.partition(".")[0] == "pretune":
                patch.delitem(sys.modules, name)
        try:
            done = CliRunner().invoke(import_module("pretune.cli").app, [*arguments, "--json"], catch_exceptions=False)
        finally:
            for name in [each for each in sys.modules if each.partition(".")[0] == "pretune"]:
                del sys.modules[name]
    result = json.loads(done.stdout)
    assert (result["params"]["method"], result["epochs"], result["views"]) == ("pre", 2, 1)
    assert result["trainable_parameters"] == 4 * 32 + 6 * 32**2 + 8 * 32
    assert 0 <= result["test"]["h"] <= 100
    assert Path(result["prompt"]).is_file()


def test_train_takes_a_config_and_logs_to_mlflow_when_asked(cli, clip_name, images, tmp_path):
    (tmp_path / "one.yaml").write_text(
        f"data: {images}\nbackbone: {clip_name}\nparameters: {{method: coop, epochs: 2}}"
    )
    done = cli("train", "--config", "one.yaml", "--out", "my run", "--tracking-uri", "sqlite:///log.db")
    [run] = MlflowClient(f"sqlite:///{tmp_path}/log.db").search_runs(["1"])
    assert (run.data.params["method"], run.data.tags["pretune.role"]) == ("coop", "train")
    assert f"H {run.data.metrics['test/h']:.1f}" in done.stdout
    assert (tmp_path / "my run/prompt.safetensors").is_file()


def test_check_prints_the_resolved_space_and_imports_nothing_heavy(fresh_cli, tmp_path):
    done = fresh_cli("check", "--space", "pre", "--trials", "5", "--set", "encoder=bilstm", PYTHONPROFILEIMPORTTIME="1")
    resolved = yaml.safe_load(done.stdout)
    assert (resolved["trials"], resolved["parameters"]["lr"]["low"]) == (5, 0.001)
    assert "bottleneck" not in resolved["parameters"]
    assert "Note: bottleneck is dropped" in done.stderr
    assert re.findall(r"\| +(typer|torch|ray|optuna|mlflow)$", done.stderr, re.MULTILINE) == ["typer"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search --space search_spaces/encoders.yaml", "Did you mean 'encoders'?"),
        ("search --space pre --set lr", "--set needs KEY=VALUE"),
        ("search --space pre --trials 0 --set shotz=1", "2 problems"),
        ("train --method pree", "Did you mean 'pre'?"),
        ("search --space pre --out what?", "would misread the '?'"),
        ("search --space pre --tracking-uri localhost:5000", "Give a server as http://HOST:PORT"),
        ("check --space pre --tracking-uri me:secret@host", "is no address"),
        ("check --space pre --address nonsense", "HOST:PORT"),
        ("ui", "There is no search here"),
        ("search --space pre --address http://127.0.0.1:8265", "use pretune submit"),
        ("search --space pre --set storage=gs://bucket", "s3://BUCKET/PREFIX"),
        ("submit --space pre --address 127.0.0.1:8265", "needs the Jobs API's"),
        ("submit --space pre --address http://127.0.0.1:8265 --env NOT_SET", "no such variable is set here"),
        ("fetch nonsense", "ARCH:TAG"),
    ],
)
def test_bad_input_exits_with_2(cli, arguments, message):
    assert message in cli(*arguments.split(), status=2).stderr


@pytest.mark.parametrize("backbone", ["ViT-B-16:openai", "hf-hub:google/siglip-base-patch16-224"])
def test_a_model_that_cannot_be_downloaded_gets_one_message_before_ray_starts(cli, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    done = cli("search", "--space", "pre", "--backbone", backbone, status=2)
    *progress, error = done.stderr.splitlines()
    assert [line for line in progress[1:] if "images" not in line] == ["Reading digits", f"Loading {backbone}"]
    assert error.startswith(f"Error: The backbone '{backbone}' could not be downloaded")
    assert not (tmp_path / "runs").exists()
