apiVersion: 1
providers:
  - name: specfleet
    type: file
    options:
      path: /dashboards
