# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: A failover with its grace period is no alarm
    interval: 1m
    input_series:
      - { series: 'redis_semaphore_node_up{node="a"}', values: 1 0 1x10 }
      - { series: 'redis_semaphore_node_grace_seconds{node="a"}', values: 0 0 30 0x10 }
      - { series: 'redis_semaphore_node_primary{node="a"}', values: 1x12 }
      - { series: 'redis_semaphore_findings{severity="broken"}', values: 0 1 0x10 }
      - { series: 'redis_semaphore_node_acquire_errors_total{node="a"}', values: 0 9 20x10 }
      - { series: 'redis_semaphore_node_refresh_errors_total{node="a"}', values: 0 9 9x10 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []

  - name: Nor are a healthy node, old counts, a short wait and a job of half an hour
    interval: 1m
    input_series:
      - { series: 'redis_semaphore_node_up{node="a"}', values: 1x20 }
      - { series: 'redis_semaphore_node_evicted_keys_total{node="a"}', values: 3x20 }
      - { series: 'redis_semaphore_node_refresh_lost_total{node="a"}', values: 7x15 0x5 }
      - { series: 'redis_semaphore_scrape_errors', values: 0x20 }
      - { series: 'redis_semaphore_node_acquire_errors_total{node="a"}', values: 0+1x20 }
      - { series: 'redis_semaphore_node_refresh_errors_total{node="a"}', values: 0+1x20 }
      - { series: 'redis_semaphore_oldest_wait_seconds{name="api"}', values: 500x20 }
      - { series: 'redis_semaphore_oldest_holder_seconds{name="backup"}', values: 1800x20 }
      - { series: 'redis_semaphore_waiters{name="backup"}', values: 0x20 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: Servers out of reach
    interval: 1m
    input_series:
      - { series: 'redis_semaphore_node_up{node="a"}', values: 0x12 }
      - { series: 'redis_semaphore_findings{severity="broken"}', values: 1x12 }
      - { series: 'redis_semaphore_scrape_errors', values: 2x12 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="SemaphoreNodeDown", node="a"}', value: 1 }
          - { labels: '{alertname="SemaphoreBroken"}', value: 1 }
          - { labels: '{alertname="SemaphoreScrapeIncomplete"}', value: 1 }

  - name: An unsafe set-up, errors that go on, and a job that hangs while nobody waits
    interval: 15s
    input_series:
      - { series: 'redis_semaphore_findings{severity="unsafe"}', values: 1x50 }
      - { series: 'redis_semaphore_node_acquire_errors_total{node="a"}', values: 0x50 }
      - { series: 'redis_semaphore_node_refresh_errors_total{node="a"}', values: 0+5x50 }
      - { series: 'redis_semaphore_oldest_holder_seconds{name="cron"}', values: 3600+15x50 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="SemaphoreUnsafe"}', value: 1 }
          - { labels: '{alertname="SemaphoreCallsFailing", node="a"}', value: 1 }
          - { labels: '{alertname="SemaphoreHolderStuck", name="cron"}', value: 1 }

  - name: Lost leases
    interval: 1m
    input_series:
      - { series: 'redis_semaphore_node_evicted_keys_total{node="a"}', values: 0 0 1 1 }
      - { series: 'redis_semaphore_node_refresh_lost_total{node="a"}', values: 4 4 5 5 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="SemaphoreKeysEvicted", node="a"}', value: 1 }
          - { labels: '{alertname="SemaphoreLeasesLost", node="a"}', value: 1 }

  - name: A grace period that goes on counts only on a primary
    interval: 1m
    input_series:
      - { series: 'redis_semaphore_node_grace_seconds{node="a"}', values: 30x4 }
      - { series: 'redis_semaphore_node_primary{node="a"}', values: 1x4 }
      - { series: 'redis_semaphore_node_grace_seconds{node="b"}', values: 30x4 }
      - { series: 'redis_semaphore_node_primary{node="b"}', values: 0x4 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="SemaphoreGrantsPaused", node="a"}', value: 1 }

  - name: A long wait is put down to a pause if there is one
    interval: 1m
    input_series:
      - { series: 'redis_semaphore_oldest_wait_seconds{name="api"}', values: 0+60x40 }
      - { series: 'redis_semaphore_oldest_holder_seconds{name="api"}', values: 3000+60x40 }
      - { series: 'redis_semaphore_waiters{name="api"}', values: 2x40 }
      - { series: 'redis_semaphore_limit{name="api"}', values: 1x40 }
      - { series: 'redis_semaphore_oldest_wait_seconds{name="paused"}', values: 0+60x40 }
      - { series: 'redis_semaphore_waiters{name="paused"}', values: 2x40 }
      - { series: 'redis_semaphore_limit{name="paused"}', values: 0x40 }
    promql_expr_test:
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="SemaphoreLongWait", name="api"}', value: 1 }
          - { labels: '{alertname="SemaphoreHolderStuck", name="api"}', value: 1 }
          - { labels: '{alertname="SemaphoreLeftPaused", name="paused"}', value: 1 }
