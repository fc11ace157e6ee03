#!/usr/bin/env bash
# A search on one node or many. It takes the flags of `pretune search`, and needs pretune[cluster] on the PATH.
#
#   sbatch --nodes=4 cluster/search.sbatch --space FILE --out SHARED/NAME
#
#SBATCH --job-name=pretune
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

export OMP_NUM_THREADS=$SLURM_CPUS_ON_NODE
address=()
started=()
ray_folder=""

# Only this job's processes are ended, by id. Other jobs may have a Ray on the same node.
# shellcheck disable=SC2317,SC2329
finish() {
    if ((${#started[@]})); then kill "${started[@]}" 2>/dev/null || true; fi
    wait
    rm -rf "$ray_folder"
}
trap finish EXIT

free_port() { python -c "import socket; print(socket.create_server(('', 0)).getsockname()[1])"; }

# It runs on each node, and offers Ray only what Slurm has allocated there.
node() {
    unset OMP_NUM_THREADS
    exec ray start --block "$@" --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
        --resources='{"TPU": 0}' --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 \
        ${SLURM_MEM_PER_NODE:+--object-store-memory=$((SLURM_MEM_PER_NODE * 400000))}
}

# On one node, pretune starts a Ray of its own, on loopback.
if ((SLURM_JOB_NUM_NODES > 1)); then
    ray_folder=$(mktemp -d /tmp/ray.XXXXXX) # short, since it holds sockets
    RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
    port=$(free_port)
    ip=$(python -c "import socket; print(socket.gethostbyname(socket.gethostname()))") # always IPv4
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
    export -f node
    # Without this file in its home, the head asks the clouds' metadata addresses where it runs.
    echo "{}" >"$ray_folder/ray_bootstrap_config.yaml"
    export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
    HOME=$ray_folder node --head --node-ip-address="$ip" --port="$port" --include-dashboard=false \
        --ray-client-server-port="$(free_port)" --temp-dir="$ray_folder" >"$ray_folder/head.log" &
    started+=($!)
    until grep -qs "Ray runtime started" "$ray_folder/head.log"; do
        kill -0 "${started[0]}"
        sleep 1
    done
    workers=$((SLURM_JOB_NUM_NODES - 1))
    # Some versions of srun do not inherit the job's cores, and would bind each node's Ray to one.
    srun --nodes=$workers --ntasks=$workers --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
        --exclude="$SLURMD_NODENAME" --kill-on-bad-exit=0 --wait=0 \
        bash -c 'node "$@"' - --address="$ip:$port" >/dev/null &
    started+=($!)
    address=(--address "$ip:$port")
fi

pretune search "${address[@]}" "$@" &
search=$!
requeue=false
trap 'requeue=true; kill "$search"' USR1 # the time limit is near
trap : TERM                              # Slurm sends this to the search too, which then needs a moment

status=0
while kill -0 "$search" 2>/dev/null; do wait "$search" || true; done
wait "$search" || status=$?
if $requeue && ((status)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
