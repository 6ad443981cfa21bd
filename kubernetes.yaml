# The server, CPU workers and a GPU worker, on your own PostgreSQL and bucket. docs/deploying.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata: { name: tapwise }
data:
  TAPWISE_HOST: 0.0.0.0
  TAPWISE_GRPC_PORT: "8001"
  TAPWISE_JOB_MEMORY_MB: "6000" # below the containers' limits, so that a job fails with a message
  TAPWISE_MAX_LOADED_MB: "4000"
  TAPWISE_KEEP_JOBS_DAYS: "90"
  TAPWISE_KEEP_EVENTS_DAYS: "30"
  TAPWISE_KEEP_EXECUTABLES_DAYS: "30"
---
apiVersion: v1
kind: Service
metadata: { name: tapwise }
spec:
  selector: { app: tapwise-server }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: tapwise-server }
spec:
  replicas: 2
  selector: { matchLabels: { app: tapwise-server } }
  template:
    metadata: { labels: { app: tapwise-server } }
    spec:
      enableServiceLinks: false # they would set TAPWISE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      volumes: [{ name: data, emptyDir: {} }]
      containers:
        - name: tapwise
          image: tapwise:cpu
          command: [tapwise, serve] # with a worker of its own, since only a CPU like its own can compile for it
          envFrom: [{ configMapRef: { name: tapwise } }, { secretRef: { name: tapwise } }]
          volumeMounts: [{ name: data, mountPath: /var/lib/tapwise/data }]
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          resources: { requests: { cpu: 2, memory: 8Gi }, limits: { memory: 16Gi } }
          ports: [{ name: http, containerPort: 8000 }, { name: grpc, containerPort: 8001 }]
          startupProbe: { httpGet: { path: /v2/health/ready, port: http }, periodSeconds: 5, failureThreshold: 60 }
          readinessProbe: { httpGet: { path: /v2/health/ready, port: http }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /v2/health/live, port: http }, timeoutSeconds: 10, failureThreshold: 6 }
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } } # until the Service has stopped sending
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: tapwise-worker }
spec:
  replicas: 2
  selector: { matchLabels: { app: tapwise-worker } }
  template:
    metadata: { labels: { app: tapwise-worker } }
    spec:
      enableServiceLinks: false # they would set TAPWISE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      volumes: [{ name: data, emptyDir: {} }]
      containers:
        - name: tapwise
          image: tapwise:cpu
          command: [tapwise, worker]
          envFrom: [{ configMapRef: { name: tapwise } }, { secretRef: { name: tapwise } }]
          volumeMounts: [{ name: data, mountPath: /var/lib/tapwise/data }]
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          resources: { requests: { cpu: 2, memory: 4Gi }, limits: { memory: 16Gi } }
          startupProbe:
            { exec: { command: [tapwise, worker, --health] }, timeoutSeconds: 20, failureThreshold: 30 }
          # Slow to give up, since it also fails while the database is away.
          livenessProbe:
            { exec: { command: [tapwise, worker, --health] }, timeoutSeconds: 20, periodSeconds: 60, failureThreshold: 10 }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: tapwise-worker-gpu }
spec:
  replicas: 1
  strategy: { type: Recreate } # a new pod could not get the old one's card
  selector: { matchLabels: { app: tapwise-worker-gpu } }
  template:
    metadata: { labels: { app: tapwise-worker-gpu } }
    spec:
      enableServiceLinks: false # they would set TAPWISE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      volumes: [{ name: data, emptyDir: {} }]
      containers:
        - name: tapwise
          image: tapwise:cuda
          command: [tapwise, worker, --target, cuda]
          envFrom: [{ configMapRef: { name: tapwise } }, { secretRef: { name: tapwise } }]
          volumeMounts: [{ name: data, mountPath: /var/lib/tapwise/data }]
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          resources: { requests: { cpu: 4, memory: 8Gi }, limits: { memory: 16Gi, nvidia.com/gpu: 1 } }
          startupProbe:
            { exec: { command: [tapwise, worker, --health] }, timeoutSeconds: 20, failureThreshold: 30 }
          # Slow to give up, since it also fails while the database is away.
          livenessProbe:
            { exec: { command: [tapwise, worker, --health] }, timeoutSeconds: 20, periodSeconds: 60, failureThreshold: 10 }
