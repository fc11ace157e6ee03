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

FILES = Path(__file__).parents[1] / "cluster"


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


def test_only_mlflow_has_a_port_and_that_on_loopback():
    services = yaml.safe_load((FILES / "compose.yaml").read_text())["services"]
    ports = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert ports == {"mlflow": ["${MLFLOW_ADDRESS:-127.0.0.1}:5000:5000"]}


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
    assert "gpu: 0.25" in cli("check", *shlex.split(job["spec"]["entrypoint"])[2:], "--space", "encoders").stdout


def test_the_slurm_script_requeues_on_one_node_and_resumes_on_several(clip_name, images, tmp_path):
    require_loopback_only()
    stand_ins = {
        "scontrol": f'echo "$@" > {tmp_path}/scontrol.txt',
        "srun": f'echo "$@" > {tmp_path}/srun.txt; exec sleep 900',
        "hostname": "echo 127.0.0.1",
        "pretune": f'exec {shlex.join(PRETUNE)} "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    variables |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1", "SLURM_MEM_PER_NODE": "1000", "SLURMD_NODENAME": "n1"}
    variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "ray_folder": str(tmp_path)}  # which it must not delete
    command = [FILES / "search.sbatch", "--space", "encoders", "--data", images, "--backbone", clip_name, "--json"]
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

    def runs_on_one_core(job):
        job.awaits(lambda: re.search(r"trial \d (complete|pruned)", job.stderr))
        [raylet] = [each for each in job.family() if each.name() == "raylet"]
        assert re.search(r"static_resource_list=\S*\bCPU,1\b", " ".join(raylet.cmdline()))

    with Program(command, tmp_path / "log", env=variables | {"SLURM_JOB_NUM_NODES": "1"}) as job:
        runs_on_one_core(job)
        job.process.send_signal(signal.SIGUSR1)
        job.ends(130)
    assert (tmp_path / "scontrol.txt").read_text() == "requeue 7\n"

    with Program(command, tmp_path / "log", env=variables | {"SLURM_JOB_NUM_NODES": "3"}) as job:
        runs_on_one_core(job)
        audit(json.loads(job.ends(0).stdout), 6)
    assert re.search(r"--nodes=2 .*--exclude=n1 .*--address=127.0.0.1:\d+", (tmp_path / "srun.txt").read_text())
