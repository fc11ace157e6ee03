# One image for the head and the workers. PyPI's torch brings CUDA, and the host needs a driver as new as that CUDA.
#
#   docker build -f cluster/Dockerfile -t REGISTRY/pretune --build-arg BACKBONE=ViT-B-16:openai .

FROM python:3.11-slim-bookworm

# KubeRay's probes use wget. The cluster launcher uses rsync and ssh.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

# boto3 is for the cluster launcher's autoscaler.
# hadolint ignore=DL3013
RUN --mount=target=/source pip install --no-cache-dir "/source[cluster,video]" boto3

USER 1000
WORKDIR /home/ray
# The cluster launcher looks for HOME among the image's variables, and would otherwise mount its files under /root.
ENV HOME=/home/ray \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Without this file, Ray's head asks the clouds' metadata addresses where it runs. The cluster launcher replaces it.
RUN echo "{}" > ray_bootstrap_config.yaml

# For a gated model, add --secret id=HF_TOKEN, which stays out of the image.
ARG BACKBONE=""
RUN --mount=type=secret,id=HF_TOKEN,uid=1000 \
    if [ -n "$BACKBONE" ]; then HF_TOKEN_PATH=/run/secrets/HF_TOKEN pretune fetch "$BACKBONE"; fi
