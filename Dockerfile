# docker build -t puna .
# docker build -t puna:cuda --build-arg VARIANT=cuda .
# docker build -t puna:cluster --build-arg EXTRAS=cluster .
ARG VARIANT=cpu
ARG CUDA_VERSION=12.8.1

# Each variant has a base to build on and one to run on, with the same Python.
FROM debian:trixie-slim AS cpu-build
FROM debian:trixie-slim AS cpu-run

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-build
ENV BACKEND_ARGS=-DGGML_CUDA=ON
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda-run


FROM ${VARIANT}-build AS llama
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates python3-venv
WORKDIR /src
COPY pyproject.toml ./
COPY native native
COPY scripts/install.py scripts/portable_wheel.py scripts/
ARG CMAKE_ARGS=""
RUN python3 -m scripts.portable_wheel /wheels $BACKEND_ARGS $CMAKE_ARGS


FROM llama AS packages
COPY README.md LICENSE ./
COPY server server
ARG EXTRAS=""
# The wheel has a second copy of the libraries, for linking against, which is large with CUDA.
RUN python3 -m venv /opt/puna \
    && /opt/puna/bin/pip install --no-cache-dir /wheels/*.whl ".${EXTRAS:+[$EXTRAS]}" \
    && rm -rf /opt/puna/lib/python3.*/site-packages/lib


FROM ${VARIANT}-run
# User 1000 has the home that it has in Ollama's image, where compose files mount its volume.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --non-unique --gid 1000 puna \
    && useradd --non-unique --uid 1000 --gid 1000 --home-dir /home/ubuntu --create-home puna \
    && chmod 755 /root
COPY --from=packages /opt/puna /opt/puna
COPY docker/entrypoint.sh /usr/bin/puna
COPY docker/healthcheck.sh /usr/bin/puna-healthcheck
RUN chmod 755 /usr/bin/puna /usr/bin/puna-healthcheck && ln -s puna /usr/bin/ollama

ENV OLLAMA_HOST=0.0.0.0:11434
EXPOSE 11434
# The server answers only when PUNA_PULL's models are there. The first answer ends the wait.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h CMD ["puna-healthcheck"]
ENTRYPOINT ["puna"]
CMD ["serve"]
