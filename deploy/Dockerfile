# One image for every role. Build from the repository's root.
FROM python:3.12-slim

# "cpu" leaves out gigabytes of CUDA libraries; "cuda" brings them, and needs only the driver.
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN if [ "$TORCH" = cpu ]; then \
      pip install 'torch==2.13.*' --index-url https://download.pytorch.org/whl/cpu; \
    else \
      pip install 'torch==2.13.*'; \
    fi

COPY . /src
RUN pip install /src && rm -r /src

RUN useradd --create-home specfleet && install -d -o specfleet /models
USER specfleet
WORKDIR /home/specfleet
ENV HF_HOME=/models
ENTRYPOINT ["specfleet"]
CMD ["--help"]
