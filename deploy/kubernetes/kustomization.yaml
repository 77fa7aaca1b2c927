# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: specfleet

resources:
  - namespace.yaml
  - redis.yaml
  - roles.yaml
  - autoscaling.yaml

patches:
  - path: pod.yaml
    target: {kind: Deployment}

images:
  - name: specfleet
    newName: registry.example.com/specfleet # where you pushed deploy/Dockerfile's image
    newTag: cpu

configMapGenerator:
  - name: settings
    literals:
      - SPECFLEET_REDIS_URL=redis://redis:6379
      - SPECFLEET_TARGET_MODEL_NAME=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - SPECFLEET_DRAFT_MODEL_NAME=auto # targets read it too, since they run a head
      - SPECFLEET_METRICS_HOST=0.0.0.0
      - SPECFLEET_METRICS_PORT=9464
      - SPECFLEET_LOG_FORMAT=json
