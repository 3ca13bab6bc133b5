# Each replica is a whole deployment, with one GPU for the verifier and one for the drafter.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: minedraft
spec:
  replicas: 2
  selector:
    matchLabels: {app: minedraft}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge would need GPUs to spare
  template:
    metadata:
      labels: {app: minedraft}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      terminationGracePeriodSeconds: 300  # keep it above the longest answer
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: minedraft
          image: minedraft:0.1.0  # as you pushed it
          args: [--max-num-seqs, "64"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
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
          startupProbe:  # up to 20 minutes for weights, kernels and graphs
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /v2/models/orchestrator/ready, port: http}
            timeoutSeconds: 6
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 6
            failureThreshold: 6
          lifecycle:
            preStop:  # Triton cuts open streams when it stops, so wait for the Service to let go and for them to end
              exec:
                command:
                  - sh
                  - -c
                  - >-
                    sleep 5;
                    while curl --silent --noproxy '*' --max-time 5 http://127.0.0.1:8002/metrics
                    | grep --quiet --extended-regexp '^vllm:num_requests_(running|waiting)[{].*[}] [1-9]';
                    do sleep 1; done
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
