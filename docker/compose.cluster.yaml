# A head and two nodes, with the API on http://localhost:11434:
#   RAY_AUTH_TOKEN=$(openssl rand -hex 32) docker compose -f docker/compose.cluster.yaml up
name: puna-cluster

x-environment: &environment
  PATH: /usr/bin:/bin:/opt/puna/bin
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random text}

x-common: &common
  image: puna:cluster
  user: "1000:1000" # Ray and Puna share sockets
  init: true
  shm_size: 512m
  restart: unless-stopped

x-node: &node
  <<: *common
  pull_policy: never # the head's build makes it
  entrypoint:
    - sh
    - -c
    - exec ray start --block --address=head:6379 --node-name=$$(hostname) --object-store-memory=268435456
  environment: *environment
  healthcheck:
    disable: true # the image's own asks for the API, which a node does not have
  depends_on:
    head:
      condition: service_healthy

services:
  # It has the store and the API. It gives no CPUs, so no model runs on it.
  head:
    <<: *common
    pull_policy: build # from this checkout, never a stranger's image of that name
    build:
      context: ..
      args:
        EXTRAS: cluster
    entrypoint:
      - sh
      - -c
      - >-
        ray start --head --num-cpus=0 --num-gpus=0 --include-dashboard=false --node-name=head
        --object-store-memory=268435456 && exec puna serve --ray head:6379
    environment:
      <<: *environment
      PUNA_PULL: ${PUNA_PULL-hf.co/HuggingFaceTB/SmolLM2-360M-Instruct}
      PUNA_MIN_REPLICAS: ${PUNA_MIN_REPLICAS:-2}
      PUNA_MAX_REPLICAS: ${PUNA_MAX_REPLICAS:-2}
      # These are passed on if they are set.
      PUNA_API_KEY:
      HF_TOKEN:
    ports:
      - 127.0.0.1:${PUNA_PORT:-11434}:11434 # and none of Ray's
    volumes:
      - head:/home/ubuntu
    stop_grace_period: 75s # to end the replies and remove the replicas

  node-1:
    <<: *node
    hostname: node-1
    volumes:
      - node-1:/home/ubuntu

  node-2:
    <<: *node
    hostname: node-2
    volumes:
      - node-2:/home/ubuntu

volumes:
  head:
  node-1:
  node-2:
