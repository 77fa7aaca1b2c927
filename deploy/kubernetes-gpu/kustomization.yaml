# kubectl apply -k deploy/kubernetes-gpu
# Needs NVIDIA's device plugin, and an image built with --build-arg TORCH=cuda.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes

images:
  - name: registry.example.com/specfleet
    newTag: cuda

patches:
  - target: {kind: Deployment, name: draft|target}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1
      # With the device named, a worker that finds no GPU exits rather than serve on the CPU.
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SPECFLEET_DRAFT_DEVICE, value: cuda}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SPECFLEET_TARGET_DEVICE, value: cuda}
      # GKE mounts the driver here, and does not tell the linker.
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
  # For NCCL, between a target's ranks.
  - target: {kind: Deployment, name: target}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: shm, mountPath: /dev/shm}
