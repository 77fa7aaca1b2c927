# A patch for every role's Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  selector: {}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      terminationGracePeriodSeconds: 35 # drain_s, ten more, and the gateway's preStop
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: specfleet
          image: specfleet
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secrets, optional: true} # SPECFLEET_API_KEY, HF_TOKEN
          ports:
            - {name: metrics, containerPort: 9464}
          # The port opens once the model is loaded, and a download may take an hour.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 8
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            timeoutSeconds: 8
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
