# Each replica is a complete server, with one GPU for the verifier and one for the drafter.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: minedraft
spec:
  replicas: 2
  selector:
    matchLabels: {app: minedraft}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge pod would need spare GPUs
  template:
    metadata:
      labels: {app: minedraft}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      terminationGracePeriodSeconds: 300  # must exceed --shutdown-timeout
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: minedraft
          image: minedraft:0.1.0  # change this to the name that you pushed
          args: [--max-num-seqs, "64", --openai-port, "9000", --shutdown-timeout, "270"]
          env:
            - name: MINEDRAFT_API_KEY  # kubectl create secret generic minedraft --from-literal api-key=...
              valueFrom:
                secretKeyRef: {name: minedraft, key: api-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 9000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 2, memory: 32Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: scratch, mountPath: /tmp}
          startupProbe:  # up to 20 minutes to load weights, compile kernels and capture CUDA graphs
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            exec: {command: [minedraft, health]}
            timeoutSeconds: 10
          livenessProbe:  # serve reloads a lost worker, and exits if the verifier cannot be recovered
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 6
            failureThreshold: 6
          lifecycle:
            preStop:  # lets the Service drop this pod before SIGTERM makes it reject requests
              exec: {command: [sleep, "5"]}
      volumes:
        - name: shared-memory  # every call between the models passes through it
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: minedraft
spec:
  selector: {app: minedraft}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 8002, targetPort: metrics}
    - {name: openai, port: 9000, targetPort: openai}
