# docker build -t echo-lightning .
# docker run --gpus all --shm-size 8g -v ~/data:/data:ro -v ~/runs:/runs echo-lightning train gemtrans/demo
# PyTorch's wheels bring their own CUDA libraries, and run on a CPU too: leave out --gpus.
FROM python:3.12-slim

# torch.compile needs a compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY echo_lightning echo_lightning
COPY experiments experiments
COPY sweeps sweeps
COPY sweeps /sweeps
RUN pip install --no-cache-dir . \
    && useradd --uid 1000 --create-home echo \
    && install -d -o echo /data /runs

# Downloads and phantoms go to the volume, so they outlast the container, under any --user.
ENV HOME=/runs USER=echo XDG_CACHE_HOME=/runs/.cache
USER 1000
VOLUME ["/data", "/runs"]
# Runs go to ./runs by default.
WORKDIR /
ENTRYPOINT ["echo-lightning"]
CMD ["--help"]
