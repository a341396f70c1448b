# It needs your registry in place of registry.example, and a secret with the first key: see docs/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stockade
  namespace: stockade
data:
  sandbox-image: registry.example/stockade:default
  server.toml: |
    backend = "cluster"

    [backends.cluster]
    type = "kubernetes"
    namespace = "stockade-sandboxes"
    # Once node/stockade.json is on every node. `allowed_domains` and desktops need it.
    # seccomp_profile = "stockade.json"
---
# Saved and paused sandboxes, snapshots, secrets, the audit log, the API keys and the console's operators.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stockade
  namespace: stockade
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stockade
  namespace: stockade
spec:
  # A sandbox belongs to the process that made it, so a second replica would not know the first one's.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: stockade
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stockade
    spec:
      serviceAccountName: stockade
      enableServiceLinks: false
      # Above --drain and --save-time together, or a restart would lose the sandboxes that are not yet saved.
      terminationGracePeriodSeconds: 100
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: registry.example/stockade:server
          # A deleted or evicted pod is replaced while it still saves its sandboxes, so the new one waits for it.
          command: [flock, --no-fork, /var/lib/stockade/turn, python, -m, stockade, serve]
          args: [--host=0.0.0.0, --config=/etc/stockade/server.toml, --drain=20, --save-time=60]
          env:
            - name: STOCKADE_HOME
              value: /var/lib/stockade/home
            - name: STOCKADE_KUBERNETES_IMAGE
              valueFrom:
                configMapKeyRef:
                  name: stockade
                  key: sandbox-image
            - name: STOCKADE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: stockade
                  key: api-key
          ports:
            - name: http
              containerPort: 8900
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # Fails until each template has started a sandbox. The log has the cause.
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/stockade
              readOnly: true
            - name: state
              mountPath: /var/lib/stockade
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: stockade
        - name: state
          persistentVolumeClaim:
            claimName: stockade
        - name: tmp
          emptyDir:
            sizeLimit: 2Gi
---
apiVersion: v1
kind: Service
metadata:
  name: stockade
  namespace: stockade
spec:
  selector:
    app.kubernetes.io/name: stockade
  ports:
    - name: http
      port: 8900
      targetPort: http
