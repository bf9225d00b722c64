apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierwise-proxy
spec:
  replicas: 2
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &proxy
      app.kubernetes.io/name: tierwise
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels: *proxy
    spec:
      # --lame-duck, then limits.drain_s, then up to 10 s to store the last rows.
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *proxy}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: config, configMap: {name: tierwise}}
        - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
      containers:
        - name: proxy
          image: tierwise
          args: [serve, --host, 0.0.0.0, --no-worker, --lame-duck, "15"]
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
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            # Fits the default limits.in_flight_mb; raise the two together.
            limits: {memory: 1Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: tierwise
spec:
  selector:
    app.kubernetes.io/name: tierwise
    app.kubernetes.io/component: proxy
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tierwise-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tierwise
      app.kubernetes.io/component: proxy
