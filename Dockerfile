# docker build --target gpu -t rwkv7 .    (or --target cpu)
# docker run --gpus all -p 127.0.0.1:8000:8000 -v rwkv7:/data --stop-timeout 60 rwkv7 serve --model 1.5b
#
# docs/serving.md has the rest.
FROM python:3.12-slim-bookworm AS base

RUN pip install --no-cache-dir 'uv==0.13.*' \
    && useradd --uid 1000 --home-dir /data --no-create-home rwkv7 \
    && install --directory --mode 1777 /data

# Bytecode is compiled now, since a read-only root could not keep it.
ENV UV_SYSTEM_PYTHON=1 \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1

# All that is written goes to the one volume. USER names a user id that /etc/passwd does not, as PyTorch needs.
ENV HOME=/data \
    TMPDIR=/data \
    USER=rwkv7 \
    HF_HOME=/data/huggingface \
    TRITON_CACHE_DIR=/data/triton \
    NUMBA_CACHE_DIR=/data/numba \
    RWKV7_DATA_DIR=/data/sessions \
    RWKV7_HOST=0.0.0.0 \
    RWKV7_PORT=8000
WORKDIR /data
EXPOSE 8000

# The port is closed until the model is ready, and a first start downloads it.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python", "-P", "-m", "rwkv7.server.probe"]
ENTRYPOINT ["rwkv7"]
CMD ["serve"]


# The dependencies are gigabytes. They are listed in a file, so that only a change of that list installs them again.
FROM base AS source
WORKDIR /src
COPY . .
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['replicas'], sep='\n')" > gpu.txt \
    && grep --invert-match '^triton' gpu.txt > cpu.txt \
    && uv build --wheel --out-dir /wheel


FROM base AS cpu
COPY --from=source /src/cpu.txt /opt/rwkv7/requirements.txt
RUN uv pip install --torch-backend cpu --requirements /opt/rwkv7/requirements.txt
COPY --from=source /wheel /opt/rwkv7
RUN uv pip install --no-deps /opt/rwkv7/*.whl && find /data -mindepth 1 -delete
USER 1000
VOLUME /data


# PyTorch's wheels bring their own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM base AS gpu
# Triton builds its launchers at run time. The base image has Python's headers. Debian drops old versions, so no pins.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=source /src/gpu.txt /opt/rwkv7/requirements.txt
RUN uv pip install --requirements /opt/rwkv7/requirements.txt
COPY --from=source /wheel /opt/rwkv7
RUN uv pip install --no-deps /opt/rwkv7/*.whl && find /data -mindepth 1 -delete
# Naming the device makes a missing GPU an error, where the default would serve from the CPU.
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV RWKV7_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 1000
VOLUME /data
