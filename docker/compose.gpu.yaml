# Adds NVIDIA GPUs. The host needs the NVIDIA Container Toolkit.
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up
services:
  puna:
    image: puna:cuda
    build:
      args:
        VARIANT: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
