# A worker listens on no port, so it has no probes. One that stalls shows as an audit backlog.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierwise-worker
spec:
  replicas: 1
  selector:
    matchLabels: &worker
      app.kubernetes.io/name: tierwise
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *worker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: config, configMap: {name: tierwise}}
        - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
      containers:
        - name: worker
          image: tierwise
          args: [worker]
          workingDir: /etc/tierwise
          envFrom:
            - secretRef: {name: tierwise}
          env:
            # Named, so that a pod without it never falls back to a database of its own.
            - name: TIERWISE_DATABASE
              valueFrom: {secretKeyRef: {name: tierwise, key: TIERWISE_DATABASE}}
          volumeMounts:
            - {name: config, mountPath: /etc/tierwise, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
