# From the repository's root, or with a folder that `carpool bundle` wrote as the context:
#   docker build -f deploy/Dockerfile -t carpool .
ARG IMAGE=763104351884.dkr.ecr.us-east-1.amazonaws.com/djl-inference:0.36.0-lmi27.0.0-cu130
FROM ${IMAGE}

COPY . /opt/ml/model

# Installed here, so that a start needs no package index.
RUN if [ -f /opt/ml/model/requirements.txt ]; then \
        pip3 install --no-cache-dir -r /opt/ml/model/requirements.txt \
        && rm /opt/ml/model/requirements.txt; \
    fi

# The image would serve management, which can load code, on the inference port.
ENV SERVING_MANAGEMENT_ADDRESS=unix:/tmp/djl-management.sock \
    SAGEMAKER_MODEL_SERVER_VMARGS=-Djava.util.concurrent.ForkJoinPool.common.parallelism=768 \
    SERVING_CHUNKED_READ_TIMEOUT=3600 \
    SERVING_FAIL_FAST=true \
    SAGEMAKER_HEALTH_CHECK_OVERRIDE=true \
    OPT_OUT_TRACKING=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    TENSOR_PARALLEL_DEGREE=1

HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8080/ping"]
