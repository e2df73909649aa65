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

      - alert: SemaphoreBroken
        expr: redis_semaphore_findings{severity="broken"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Semaphores can't be granted or refreshed. `redis-sem doctor` says why."

      - alert: SemaphoreUnsafe
        expr: redis_semaphore_findings{severity="unsafe"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One fault could break a limit or end the jobs. `redis-sem doctor` says why."

      # `doctor` makes a few calls that fail on purpose.
      - alert: SemaphoreCallsFailing
        expr: rate(redis_semaphore_node_acquire_errors_total[2m]) + rate(redis_semaphore_node_refresh_errors_total[2m]) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Calls to {{ $labels.node }} have been getting errors for 5 minutes. Its INFO errorstats names them."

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
        expr: redis_semaphore_paused_seconds > 0 or redis_semaphore_waiters > 0 and redis_semaphore_limit == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has been paused for 30 minutes."

      - alert: SemaphoreHolderStuck
        expr: redis_semaphore_oldest_holder_seconds > 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Someone has held {{ $labels.name }} for over an hour."

      - alert: SemaphoreScrapeIncomplete
        expr: redis_semaphore_scrape_errors > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The exporter can't read some figures. Its log says why."
