# From the repository's root:
#   docker build -f deploy/Dockerfile -t datasite:cpu .
#   docker build -f deploy/Dockerfile -t datasite:cuda --build-arg TORCH=cuda .
# torch's CUDA wheels bring their own libraries, so the host needs only NVIDIA's driver and toolkit.
ARG BASE=python:3.15-slim-trixie
ARG TORCH=cpu

FROM ${BASE} AS environment
COPY constraints.txt /
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/constraints.txt
RUN python3 -m venv /opt/datasite

FROM environment AS torch-cpu
RUN /opt/datasite/bin/pip install --no-deps torch --index-url https://download.pytorch.org/whl/cpu

FROM environment AS torch-cuda
RUN /opt/datasite/bin/pip install torch

FROM torch-${TORCH} AS build
COPY . /src
RUN /opt/datasite/bin/pip install /src && install -m 755 /src/deploy/datasite-start /opt/datasite/bin

FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /var/lib/datasite datasite \
    && install -d -o datasite -g datasite -m 700 /var/lib/datasite
COPY --from=build /opt/datasite /opt/datasite
ENV PATH=/opt/datasite/bin:$PATH \
    DATASITE_HOME=/var/lib/datasite/home \
    RESEARCHER_HOME=/var/lib/datasite/researcher
USER 10001:10001
WORKDIR /var/lib/datasite
EXPOSE 7443
HEALTHCHECK --interval=30s --timeout=30s --start-period=60s CMD ["datasite", "status"]
CMD ["datasite", "serve"]
