# docker build -t rwkv7 .
# docker run --gpus all -p 127.0.0.1:8000:8000 -v rwkv7:/data rwkv7 serve --model 1.5b
#
# PyTorch's wheels bring their own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
# Without --gpus the same image runs on the CPU.
FROM python:3.12-slim-bookworm

# Triton builds its launchers at run time. The base image already has Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The dependencies are gigabytes, so they get a layer that a change of the source leaves alone.
WORKDIR /src
COPY pyproject.toml .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --requirement requirements.txt

COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && rm -rf build \
    && useradd --uid 1000 --home-dir /data --no-create-home rwkv7 \
    && install --directory --owner rwkv7 --group rwkv7 /data

# Downloaded models, compiled kernels and sessions go to the one volume.
ENV HOME=/data \
    HF_HOME=/data/huggingface \
    TRITON_CACHE_DIR=/data/triton \
    RWKV7_DATA_DIR=/data/sessions \
    RWKV7_HOST=0.0.0.0 \
    RWKV7_PORT=8000
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8000

ENTRYPOINT ["rwkv7"]
CMD ["serve"]
