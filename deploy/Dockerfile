# From the repository's root: docker build -f deploy/Dockerfile -t minedraft .
ARG TRITON_RELEASE=26.09
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3

# The GPU kernels' launchers and the CPU kernels are compiled at the first start.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# Use the image's Python, which its Python backend is built for. Remove nvidia-pytriton: the image has a newer server.
COPY . /src
RUN python3 -m venv /opt/minedraft \
    && grep -v '^triton==' /src/constraints.txt > /src/image-constraints.txt \
    && /opt/minedraft/bin/pip install --no-cache-dir --constraint /src/image-constraints.txt /src \
    && /opt/minedraft/bin/pip uninstall --yes nvidia-pytriton
ENV PATH=/opt/minedraft/bin:$PATH HF_HOME=/opt/models

# torch brings its own CUDA 13, which needs driver 580 or later. The image's forward-compatible driver is not set up,
# because that takes root and a writable file system. So NVIDIA's runtime must refuse an older driver.
ENV NVIDIA_REQUIRE_CUDA="cuda>=13.0"

# The container downloads nothing at run time, so fetch its models now. Pass MODELS="" to mount folders instead.
ARG MODELS="HuggingFaceTB/SmolLM2-1.7B-Instruct HuggingFaceTB/SmolLM2-135M-Instruct"
RUN --mount=type=secret,id=hf_token,env=HF_TOKEN \
    python -c 'import sys; from minedraft.checkpoints.hub import fetch; list(map(fetch, sys.argv[1:]))' $MODELS \
    && mkdir -p "$HF_HOME" && chmod -R a+rX "$HF_HOME"

# The server writes only under /tmp and /dev/shm.
ENV HF_HUB_OFFLINE=1 HOME=/tmp USER=minedraft
USER 10001:10001
WORKDIR /tmp
EXPOSE 8000 8001 8002
ENTRYPOINT ["minedraft", "serve", "--tritonserver", "/opt/tritonserver/bin/tritonserver", "--host", "0.0.0.0"]
