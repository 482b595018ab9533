# docker compose -f deploy/compose.yaml up --build
services:
  carpool:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    ports:
      - 127.0.0.1:8080:8080
    environment:
      OPTION_MODEL_ID: ${OPTION_MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
      # Passed on only if they are set in your shell.
      OPTION_MAX_BATCH_INPUTS:
      OPTION_MAX_BATCH_TOKENS:
      OPTION_MAX_LATENCY_MS:
      HF_TOKEN:
    volumes:
      - models:/tmp/.cache/huggingface
    shm_size: 2gb
    # Remove this section to run on the CPU.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
