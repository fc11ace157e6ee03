"""What leaves the machine: images with a report, and credentials with a submitted search."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants, hf_api
from reports import classifier

from pretune.cluster.connecting import RAY_ENVIRONMENT
from pretune.decision.search import Search
from pretune.tracking.store import connect, folder_uri
from pretune.tracking.tracker import SearchTracker


@pytest.mark.parametrize(
    ("is_own", "options", "has_images"), [(True, [], True), (False, [], False), (False, ["--upload-images"], True)]
)
def test_only_the_folders_own_store_gets_the_images_unasked(cli, tracking_uri, tmp_path, is_own, options, has_images):
    classifier(folder := tmp_path / "search")
    rows = [f"{tiny.write_picture(tmp_path / f'{at}.png', at).name},{'ab'[at % 2]}" for at in range(24)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    store = connect(folder_uri(folder) if is_own else tracking_uri)
    run_id = SearchTracker(store, Search.open(folder)).run_id
    done = cli("report", folder, "--data", "labels.csv", "--tracking-uri", store.uri, *options)

    local, logged = folder / "report", Path(store.client.download_artifacts(run_id, "report", tmp_path))
    withheld = {file.stem for file in local.glob("[!.]*") if not (logged / file.name).exists()}
    assert withheld == (set() if has_images else {"suspected-labels"})
    assert any("0.png" in file.read_text("utf-8") for file in logged.iterdir()) == has_images
    ours, theirs = ((each / "report.html").read_text("utf-8") for each in (local, logged))
    assert len(re.findall("data:image/(?:png|jpeg)", ours)) == 2
    assert set(re.findall(r"data:image/(\w+)", theirs)) == ({"svg", "png"} if has_images else {"svg"})
    assert re.findall("<h2>.*", theirs) == re.findall("<h2>.*", ours)
    assert ("--upload-images" in theirs, "--upload-images" in done.stderr) == (not has_images,) * 2


class HubAndHead(BaseHTTPRequestHandler):
    """Answers as the model hub and as Ray's Jobs API, to their real clients."""

    def do_GET(self):
        server, model = self.server, self.path.removeprefix("/api/models/org/")
        if model != self.path:
            server.asked.append((model, self.headers["Authorization"]))
            status = {"private": 401, "down": 500}.get(model, 200)
            self.answer({"id": f"org/{model}", "gated": model == "gated" and "manual"}, status)
        elif self.path == "/api/jobs/":
            job = {key: server.job[key] for key in ("submission_id", "entrypoint", "metadata")}
            self.answer([job | {"type": "SUBMISSION", "status": "PENDING"}])
        elif self.path == "/api/v0/cluster_metadata":
            self.answer({"data": {"pythonVersion": server.python}})
        else:
            self.answer({"ray_version": server.ray_version})

    def do_POST(self):
        self.server.job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(dict.fromkeys(("job_id", "submission_id"), self.server.job["submission_id"]))

    def answer(self, document, status=200):
        self.send_response(status)
        if status == 401:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def submit(cli, monkeypatch):
    """Return the variables that reach the head, the notes, and the questions to the hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubAndHead) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        secrets = dict.fromkeys(("HF_TOKEN", "AWS_SECRET_ACCESS_KEY"), "secret")
        for name, value in (RAY_ENVIRONMENT | secrets | {"no_proxy": "127.0.0.1", "AWS_REGION": "north"}).items():
            monkeypatch.setenv(name, value)

        # Ray would keep this test's token, or the lack of one, for every later Ray in this process.
        monkeypatch.setattr("ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled", lambda _: {})

        def submit(*arguments, ray="2.61.0", python="3.11.0", status=0):
            server.asked, server.ray_version, server.python, server.job = [], ray, python, None
            notes = cli("submit", "--space", "pre", "--address", url, "--detach", *arguments, status=status).stderr
            assert "secret" not in notes
            return server.job and server.job["runtime_env"]["env_vars"], notes, server.asked

        yield submit
        server.shutdown()


@pytest.mark.parametrize("backbone", ["ViT-B-16:openai", "ViT-L-14:openai", "local-dir:/weights"])
def test_a_listed_or_a_local_model_gets_no_token_and_the_hub_is_not_asked(submit, backbone):
    variables, notes, asked = submit("--backbone", backbone)
    assert ("HF_TOKEN" in variables, "HF_TOKEN" in notes, asked) == (False, False, [])


@pytest.mark.parametrize(("model", "token"), [("public", None), ("gated", "secret"), ("private", "secret")])
def test_the_token_goes_along_only_for_a_model_that_a_stranger_cannot_have(submit, model, token):
    variables, notes, asked = submit("--set", f"backbone=[ViT-B-16:openai, hf-hub:org/{model}]")
    assert (variables.get("HF_TOKEN"), "HF_TOKEN" in notes, asked) == (token, False, [(model, None)])


def test_if_the_hub_does_not_say_the_token_stays_until_the_user_sends_it(submit):
    variables, notes, _ = submit("--backbone", "hf-hub:org/down")
    assert ("HF_TOKEN" in variables, "add --env HF_TOKEN" in notes) == (False, True)
    variables, notes, _ = submit("--backbone", "hf-hub:org/down", "--env", "HF_TOKEN")
    assert (variables["HF_TOKEN"], "HF_TOKEN" in notes) == ("secret", False)


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ({"ray": "2.60.1"}, "The cluster has Ray 2.60.1, and this pretune needs 2.61"),
        ({"ray": "3.0.0.dev0"}, "The cluster has Ray 3.0.0.dev0"),
        ({"python": "3.10.12"}, "The cluster has Python 3.10.12, which is too old"),
    ],
)
def test_a_cluster_that_cannot_run_this_pretune_is_sent_nothing(submit, versions, cause):
    variables, notes, _ = submit("--env", "HF_TOKEN", status=2, **versions)
    assert (variables, cause in notes) == (None, True)


def test_another_python_is_named_and_mlflows_own_variables_go_along(submit, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://mlflow.invalid")
    variables, notes, _ = submit(ray="2.61.9", python="3.99.0")
    assert ("The cluster has Python 3.99.0" in notes, variables["PRETUNE_TRACKING_URI"]) == (
        True,
        "http://mlflow.invalid",
    )
