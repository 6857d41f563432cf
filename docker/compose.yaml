# Puna with Open WebUI, on http://localhost:3000:
#   docker compose -f docker/compose.yaml up
name: puna

services:
  puna:
    image: puna
    pull_policy: build # from this checkout, never a stranger's image of that name
    build:
      context: ..
    environment:
      PUNA_PULL: ${PUNA_PULL-hf.co/HuggingFaceTB/SmolLM2-360M-Instruct}
      # These are passed on if they are set.
      PUNA_API_KEY:
      PUNA_LOG_FORMAT:
      HF_TOKEN:
    ports:
      - 127.0.0.1:${PUNA_PORT:-11434}:11434
    volumes:
      - models:/root/.ollama
    restart: unless-stopped

  open-webui:
    image: openwebui/open-webui:${OPEN_WEBUI_VERSION:-latest}
    environment:
      OLLAMA_BASE_URL: http://puna:11434
      OLLAMA_API_CONFIGS: '{"0": {"key": "${PUNA_API_KEY:-}"}}'
      ENABLE_OPENAI_API: "false"
      # Each user's id comes with their chats, so that Puna keeps their cached prompts apart.
      ENABLE_FORWARD_USER_INFO_HEADERS: "true"
      # It would send its own tools with every chat, which a model without tools refuses.
      DEFAULT_MODEL_METADATA: '{"capabilities": {"builtin_tools": false}}'
    ports:
      - 127.0.0.1:${OPEN_WEBUI_PORT:-3000}:8080
    volumes:
      - open-webui:/app/backend/data
    depends_on:
      puna:
        condition: service_healthy
    restart: unless-stopped

volumes:
  models:
  open-webui:
