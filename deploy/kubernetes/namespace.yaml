apiVersion: v1
kind: Namespace
metadata:
  name: specfleet
  labels:
    pod-security.kubernetes.io/enforce: restricted
