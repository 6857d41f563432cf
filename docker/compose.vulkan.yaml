# Adds AMD's and Intel's GPUs, through Vulkan.
#   docker compose -f docker/compose.yaml -f docker/compose.vulkan.yaml up
services:
  puna:
    image: puna:vulkan
    build:
      args:
        VARIANT: vulkan
    environment:
      OLLAMA_VULKAN: # passed on if it is set; 1 uses an integrated GPU
    devices:
      - /dev/dri
