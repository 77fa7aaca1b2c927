# One image for every role. Build from the repository's root.
FROM python:3.12-slim

# A worker compiles its kernels when it starts, for the processor or the GPU that it finds.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*

# "cpu" leaves out gigabytes of CUDA libraries; "cuda" brings them, and needs only the driver.
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN if [ "$TORCH" = cpu ]; then \
      pip install 'torch==2.13.*' --index-url https://download.pytorch.org/whl/cpu; \
    else \
      pip install 'torch==2.13.*'; \
    fi

COPY . /src
RUN pip install /src && install /src/deploy/with-own-gpu /usr/local/bin && rm -r /src

# By number, so that Kubernetes can tell that it is not root.
RUN useradd --create-home --uid 1000 specfleet && install -d -o specfleet /models /gpu-locks
USER 1000
WORKDIR /home/specfleet
ENV HF_HOME=/models XDG_CACHE_HOME=/tmp/cache TRITON_CACHE_DIR=/tmp/cache/triton
ENTRYPOINT ["specfleet"]
CMD ["--help"]
