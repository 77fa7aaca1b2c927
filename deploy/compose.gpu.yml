# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build --scale target=2
# Needs the NVIDIA driver and container toolkit. Each replica of a role takes GPUs of its own.
x-cuda: &cuda
  build:
    args:
      TORCH: cuda
  volumes:
    - gpu-locks:/gpu-locks
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  draft:
    <<: *cuda
    entrypoint: [with-own-gpu, /gpu-locks/draft, specfleet]
    environment:
      SPECFLEET_DRAFT_DEVICE: cuda
      GPUS: ${DRAFT_GPU:-}

  target:
    <<: *cuda
    entrypoint: [with-own-gpu, /gpu-locks/target, specfleet]
    environment:
      SPECFLEET_TARGET_DEVICE: cuda
      SPECFLEET_TARGET_TENSOR_PARALLEL: ${SPECFLEET_TARGET_TENSOR_PARALLEL:-1}
      GPU_COUNT: ${SPECFLEET_TARGET_TENSOR_PARALLEL:-1}
      GPUS: ${TARGET_GPU:-}
    shm_size: 1gb # for NCCL, between a target's ranks

volumes:
  gpu-locks:
