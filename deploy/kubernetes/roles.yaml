# What the four roles share is in pod.yaml. The workers' replicas are set by autoscaling.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      containers:
        - name: specfleet
          args: [gateway, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            # The Service takes a moment to stop sending calls here.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator
spec:
  replicas: 2
  selector:
    matchLabels: {app: orchestrator}
  template:
    metadata:
      labels: {app: orchestrator}
    spec:
      containers:
        - name: specfleet
          args: [orchestrator]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: draft
spec:
  selector:
    matchLabels: {app: draft}
  template:
    metadata:
      labels: {app: draft}
    spec:
      containers:
        - name: specfleet
          args: [draft, --stand-by] # with no model to run, it idles rather than restart for ever
          env:
            # torch would count the node's cores.
            - name: SPECFLEET_DRAFT_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 3Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: target
spec:
  selector:
    matchLabels: {app: target}
  template:
    metadata:
      labels: {app: target}
    spec:
      containers:
        - name: specfleet
          args: [target]
          env:
            # torch would count the node's cores.
            - name: SPECFLEET_TARGET_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "4", memory: 10Gi}
            limits: {memory: 10Gi}
