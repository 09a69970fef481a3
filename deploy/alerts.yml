# hbmtop has already judged and steadied each status, so `for` only rides out a single bad scrape.
# Alerts of a simulated box carry simulated="true".
groups:
  - name: hbmtop
    rules:
      - alert: HbmtopSlow
        # The status selects, and the speed is the value.
        expr: hbmtop_server_speed_ratio and ignoring (status) hbmtop_server_status{status="slow"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.url }} on {{ $labels.instance }} runs at {{ $value | humanizePercentage }} of its expected speed"
          description: Open the box in hbmtop --prometheus, or run hbmtop on it, to see the cause.

      - alert: HbmtopStalled
        expr: hbmtop_server_status{status="stalled"} == 1
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.url }} on {{ $labels.instance }} has requests running and makes no tokens"
          description: Its /health may still answer 200. Drain it and restart it.

      - alert: HbmtopServerDown
        expr: hbmtop_server_status{status="down"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.url }} on {{ $labels.instance }} does not answer"
          description: See the server's log.

      - alert: HbmtopKvFilling
        # kv_filling gives a minute's notice at most, so there is no `for`. One alert spans both findings.
        expr: max without (code, severity) (hbmtop_finding{code=~"kv_filling|kv_full"})
        labels:
          severity: warning
        annotations:
          summary: "The KV pool of {{ $labels.url }} on {{ $labels.instance }} is full, or will be within a minute"
          description: Requests are preempted once it is full. Send it fewer, or enlarge the pool.

      - alert: HbmtopGpuLost
        expr: hbmtop_gpu_status{status="lost"} == 1
        labels:
          severity: critical
        annotations:
          summary: "The driver has lost GPU {{ $labels.gpu }} on {{ $labels.instance }}"
          description: Drain the box, and look for Xid errors in its kernel log.

      - alert: HbmtopExporterDown
        expr: up{job=~".*hbmtop.*"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "hbmtop export on {{ $labels.instance }} does not answer"
          description: No other alert can fire for this box. Check the box, then systemctl status hbmtop-export.
