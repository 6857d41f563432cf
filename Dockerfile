# docker build -t puna .
# docker build -t puna:vulkan --build-arg VARIANT=vulkan .
# docker build -t puna:cuda --build-arg VARIANT=cuda .
# docker build -t puna:cluster --build-arg EXTRAS=cluster .
ARG VARIANT=cpu

FROM debian:trixie-slim AS base
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/*


FROM base AS tools
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv


FROM tools AS build
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
WORKDIR /src
COPY . .
ARG VARIANT
ARG CMAKE_ARGS=""
# With the cache, a change in Puna's Python compiles nothing.
RUN --mount=type=cache,target=/root/.cache/puna python3 -m scripts.portable_wheel "$VARIANT"


# `--build-context wheel=dist` takes its place, for a wheel that is already built.
FROM scratch AS wheel
COPY --from=build /src/dist /


FROM tools AS packages
COPY --from=wheel / /wheel
ARG EXTRAS=""
RUN python3 -m venv /opt/puna \
    && /opt/puna/bin/pip install --no-cache-dir "$(echo /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"


FROM base AS cpu

# Mesa has the drivers for AMD's and Intel's GPUs.
FROM base AS vulkan
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*

# The wheel brings NVIDIA's libraries, and the Container Toolkit the driver.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM ${VARIANT}
# User 1000 has the home that it has in Ollama's image, where compose files mount its volume.
RUN groupadd --non-unique --gid 1000 puna \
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
