# One image for the driver, Ray's nodes and MLflow. Build it from the project's root:
#
#   docker build -f infra/Dockerfile -t slimsweep .
#
# PyPI's torch bundles its CUDA libraries, so a GPU node needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-bookworm

# OpenCV's libraries, SSH for target devices, rsync for Ray's launcher and wget for KubeRay's probes.
# Triton compiles its kernel launchers at run time, with gcc and the base image's Python headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgl1 libglib2.0-0 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt pip \
    && pip install --no-cache-dir --constraint /source/constraints.txt --build-constraint /source/constraints.txt \
    '/source[cluster,litert,ncnn,openvino]'

RUN useradd --create-home --uid 1000 slimsweep
USER slimsweep
WORKDIR /home/slimsweep
# Without this file, Ray's head queries the cloud metadata endpoints.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
# NVIDIA_VISIBLE_DEVICES stays unset: `all` would give a pod that requests no GPU every GPU of its node.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["slimsweep", "--help"]
