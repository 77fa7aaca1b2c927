# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
# Needs the NVIDIA driver and container toolkit. Replicas of a role share its GPU.
x-cuda: &cuda
  args:
    TORCH: cuda

services:
  draft:
    build: *cuda
    environment:
      SPECFLEET_DRAFT_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${DRAFT_GPU:-0}"]
              capabilities: [gpu]

  target:
    build: *cuda
    environment:
      SPECFLEET_TARGET_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${TARGET_GPU:-0}"]
              capabilities: [gpu]
