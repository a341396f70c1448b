# Replace registry.example with your own registry, and make the key's secret first: docs/kubernetes.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stockade
  namespace: stockade
data:
  server.toml: |
    backend = "cluster"

    [backends.cluster]
    type = "kubernetes"
    namespace = "stockade-sandboxes"
    image = "registry.example/stockade:default"
    # Once node/stockade.json is on every node. `allowed_domains` and desktops need it.
    # seccomp_profile = "stockade.json"
---
# The audit log, the API keys and the console's operators.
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
      terminationGracePeriodSeconds: 60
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
          command: [python, -m, stockade, serve, --host=0.0.0.0, --config=/etc/stockade/server.toml]
          env:
            - name: STOCKADE_HOME
              value: /var/lib/stockade/home
            - name: STOCKADE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: stockade
                  key: api-key
          ports:
            - name: http
              containerPort: 8900
          readinessProbe:
            httpGet:
              path: /health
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
