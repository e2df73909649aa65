# Prometheus alerts on the metrics of `redis-sem exporter`. The times for waits and holders suit
# jobs that take minutes: change them to suit yours.
groups:
  - name: redis-semaphore
    rules:
      - alert: SemaphoreNodeDown
        expr: redis_semaphore_node_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} does not answer."

      - alert: SemaphoreNodesUnknown
        expr: redis_semaphore_discovery_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The exporter can't find the servers. Its log says why."

      - alert: SemaphoreModuleMissing
        expr: redis_semaphore_node_module_loaded == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} lacks the module. Add loadmodule to its redis.conf."

      - alert: SemaphoreFolderUnwritable
        expr: redis_semaphore_node_crash_detection == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The module on {{ $labels.node }} can't write to dir. The server's log says why."

      - alert: SemaphoreKeysEvicted
        expr: increase(redis_semaphore_node_evicted_keys_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} evicts live leases. Set maxmemory-policy to noeviction."

      - alert: SemaphoreGrantsPaused
        expr: redis_semaphore_node_grace_seconds > 0 and redis_semaphore_node_primary == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A grace period has held grants back on {{ $labels.node }} for 2 minutes. The server's log says why."

      - alert: SemaphoreGraceOff
        expr: redis_semaphore_node_failover_grace_seconds == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Grace periods are off on {{ $labels.node }}, so a crash or a failover can exceed a limit."

      - alert: SemaphoreLeasesLost
        expr: increase(redis_semaphore_node_refresh_lost_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Holders on {{ $labels.node }} found their leases gone while they were at work."

      - alert: SemaphoreLongWait
        expr: redis_semaphore_oldest_wait_seconds > 600 unless redis_semaphore_limit == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Someone has waited for {{ $labels.name }} for over 10 minutes."

      - alert: SemaphoreLeftPaused
        expr: redis_semaphore_waiters > 0 and redis_semaphore_limit == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has been paused for 30 minutes while callers wait."

      - alert: SemaphoreHolderStuck
        expr: redis_semaphore_oldest_holder_seconds > 3600 and redis_semaphore_waiters > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Someone has held {{ $labels.name }} for over an hour while others wait."

      - alert: SemaphoreScrapeIncomplete
        expr: redis_semaphore_scrape_errors > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The exporter can't read some figures. Its log says why."
