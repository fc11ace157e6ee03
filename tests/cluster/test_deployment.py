"""The files in `cluster/`, each against its schema or linter, and the Slurm script against stand-ins for Slurm."""

import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import ray
import yaml
from processes import PRETUNE, Program
from services import BIN, require_loopback_only
from soak import audit

pytestmark = pytest.mark.cluster

FILES = Path(__file__).parents[2] / "cluster"


@pytest.mark.parametrize(
    ("linter", "file"),
    [
        ([BIN / "hadolint"], "Dockerfile"),
        (["shellcheck"], "search.sbatch"),
        ([BIN / "check-jsonschema", "--builtin-schema=vendor.compose-spec"], "compose.yaml"),
    ],
)
def test_a_linter_accepts(linter, file):
    subprocess.run([*linter, FILES / file], check=True)


def test_the_image_names_its_home_where_the_launcher_looks_for_it():
    text = (FILES / "Dockerfile").read_text()
    assert re.findall(r"(?m)^ENV HOME=(\S+)", text) == re.findall(r"(?m)^WORKDIR (\S+)", text) == ["/home/ray"]


def test_only_mlflow_has_a_port_and_that_on_loopback():
    services = yaml.safe_load((FILES / "compose.yaml").read_text())["services"]
    ports = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert ports == {"mlflow": ["${MLFLOW_ADDRESS:-127.0.0.1}:5000:5000"]}


def test_mlflow_answers_its_own_pages_at_a_private_address_and_no_others():
    from mlflow.cli import server
    from mlflow.server.security_utils import is_allowed_host_header, should_block_cors_request

    text = (FILES / "compose.yaml").read_text().replace("${MLFLOW_ADDRESS:-127.0.0.1}", "10.1.2.3")
    command = yaml.safe_load(text)["services"]["mlflow"]["command"]
    options = server.make_context("server", command[2:]).params
    assert is_allowed_host_header(options["allowed_hosts"].split(","), "10.1.2.3:5000")
    origins = options["cors_allowed_origins"].split(",")
    # The pages list runs with a POST, for which a browser names their origin.
    assert not should_block_cors_request("http://10.1.2.3:5000", "POST", origins)
    assert should_block_cors_request("http://10.1.2.4:5000", "POST", origins)


def test_rays_schema_accepts_the_launchers_file_which_brings_its_own_security_group():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((FILES / "launcher.yaml").read_text()))
    validate_config(config)
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())


def test_kubernetes_schemas_accept_the_pods_and_the_policy_and_pretune_the_entrypoint(cli):
    from kubernetes_validate import validate

    job, policy = yaml.safe_load_all((FILES / "rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    for document in (policy, *({"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups)):
        validate(document, "1.36", strict=True)
    assert (cluster["rayVersion"], cluster["authOptions"]) == (ray.__version__, {"mode": "token"})
    assert "gpu: 0.25" in cli("check", *shlex.split(job["spec"]["entrypoint"])[2:], "--space", "pre").stdout


def test_the_slurm_script_requeues_on_one_node_and_resumes_on_several(clip_name, images, tmp_path):
    require_loopback_only()
    stand_ins = {
        "scontrol": f'echo "$@" > {tmp_path}/scontrol.txt',
        "srun": f'echo "$@" > {tmp_path}/srun.txt; exec sleep 900',
        "pretune": f'exec {shlex.join(PRETUNE)} "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    variables |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1", "SLURM_MEM_PER_NODE": "1000", "SLURMD_NODENAME": "n1"}
    variables["SLURM_CPUS_PER_TASK"] = "5"
    variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "ray_folder": str(tmp_path)}  # which it must not delete
    (tmp_path / "hosts").write_text("::1 n1\n127.0.0.1 localhost n1\n")  # the node's first address is IPv6
    as_the_node = 'hostname n1 && mount --bind "$0" /etc/hosts && exec "$@"'
    command = ["unshare", "--uts", "--mount", "sh", "-c", as_the_node, tmp_path / "hosts"]
    command += [FILES / "search.sbatch", "--space", "pre", "--data", images, "--backbone", clip_name, "--json"]
    command += [
        "--out",
        tmp_path / "out",
        "--trials",
        6,
        "--set",
        "epochs=60",
        "--set",
        "views=2",
        "--set",
        "shared=true",
    ]

    def keeps_to_its_allocation(job):
        job.awaits(lambda: re.search(r"trial \d (complete|pruned)", job.stderr))
        [raylet] = [each for each in job.family() if each.name() == "raylet"]
        options = " ".join(raylet.cmdline())
        assert re.search(r"static_resource_list=\S*\bCPU,1\b", options)
        assert int(re.search(r"--object_store_memory=(\d+)", options)[1]) <= 400_000_000

    with Program(command, tmp_path / "log", env=variables | {"SLURM_JOB_NUM_NODES": "1"}) as job:
        keeps_to_its_allocation(job)
        job.process.send_signal(signal.SIGUSR1)
        job.ends(130)
    assert (tmp_path / "scontrol.txt").read_text() == "requeue 7\n"

    with Program(command, tmp_path / "log", env=variables | {"SLURM_JOB_NUM_NODES": "3"}) as job:
        keeps_to_its_allocation(job)
        audit(json.loads(job.ends(0).stdout), 6)
    launched = (tmp_path / "srun.txt").read_text()
    assert re.search(r"--nodes=2 .*--cpus-per-task=5 .*--exclude=n1 .*--address=127.0.0.1:\d+", launched)
