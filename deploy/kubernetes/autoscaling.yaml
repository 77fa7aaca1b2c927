# Needs KEDA. An entry is deleted when its request ends, so a stream's length is its backlog.
# streamLength is the backlog wanted for each replica, and the lane that asks for more decides.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: target
spec:
  scaleTargetRef: {name: target}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: redis-streams
      metadata:
        address: redis.specfleet.svc:6379
        stream: specfleet:requests
        streamLength: "8"
    - type: redis-streams
      metadata:
        address: redis.specfleet.svc:6379
        stream: specfleet:requests:batch
        streamLength: "64"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: draft
spec:
  scaleTargetRef: {name: draft}
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: redis-streams
      metadata:
        address: redis.specfleet.svc:6379
        stream: specfleet:requests
        streamLength: "16"
    - type: redis-streams
      metadata:
        address: redis.specfleet.svc:6379
        stream: specfleet:requests:batch
        streamLength: "128"
