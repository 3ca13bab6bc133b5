# Prometheus rules. docs/operations.md says what to do about each.
groups:
  - name: minedraft
    rules:
      - alert: MineDraftNotReady
        expr: minedraft:ready == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot generate: its verifier is down"}
      - alert: MineDraftSilent
        expr: increase(minedraft:heartbeats_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The orchestrator of {{ $labels.instance }} is dead or hung"}
      - alert: MineDraftErrors
        expr: increase(minedraft:request_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Requests fail on {{ $labels.instance }}"}
      - alert: MineDraftWorkerReloads
        expr: increase(minedraft:worker_reloads_total[30m]) > 1.5
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.worker }} of {{ $labels.instance }} is being reloaded repeatedly"}
      - alert: MineDraftWithoutDrafter
        expr: minedraft:drafter_down == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} runs without speculation"}
      - alert: MineDraftQueueFull
        expr: rate(minedraft:requests_rejected_total{reason="queue_full"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} rejects requests: its queue is full"}
      - alert: MineDraftTimeouts
        expr: rate(minedraft:request_timeouts_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests on {{ $labels.instance }} are timing out"}
