groups:
  - name: slatewise
    rules:
      - alert: NoWorker
        expr: absent(up{job="slatewise-worker"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is running, so no slates are sent.

      - alert: NoTrainer
        expr: absent(up{job="slatewise-trainer"} == 1)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: No trainer is running. The feature log waits in its topic, and models age.

      - alert: CheckpointsStopped
        expr: time() - slatewise_last_checkpoint_timestamp_seconds{job="slatewise-worker"} > 60
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} writes no features. Its log says whether the store or the broker is away."

      - alert: FallingBehind
        expr: sum(slatewise_lag_records) > 10000 and sum(slatewise_lag_records) >= sum(slatewise_lag_records offset 5m)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The backlog is not shrinking. Add workers, up to the number of partitions.

      - alert: SlowSlates
        expr: histogram_quantile(0.99, sum by (le) (rate(slatewise_latency_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than one fetch in a hundred waits over a second for its slates.

      - alert: RepeatedRewinds
        expr: increase(slatewise_rewinds_total[10m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps going back to its last checkpoint."

      - alert: EventsLostToRetention
        # A gap is mostly found at start-up, before the first scrape, where `increase` would not see it.
        expr: slatewise_retention_gap_records_total > 0 unless slatewise_retention_gap_records_total == slatewise_retention_gap_records_total offset 1h
        labels: { severity: critical }
        annotations:
          summary: Kafka deleted records before they were read.

      - alert: ManyDeadLetters
        expr: sum(rate(slatewise_dead_letters_total[5m])) > 0.01 * sum(rate(slatewise_events_total[5m]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of records are set aside. `slatewise tail --dead-letters` shows why.

      - alert: UsersOnSeveralWorkers
        expr: sum(rate(slatewise_write_conflicts_total[10m])) > 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Workers keep changing the same users. Key the events by user.

      - alert: ModelRefused
        expr: max(slatewise_models_refused) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A published model is damaged or does not fit the settings. An older one is served.

      - alert: ModelIsOld
        expr: max by (kind) (slatewise_model_age_seconds) > 7 * 86400
        for: 1h
        labels: { severity: info }
        annotations:
          summary: The {{ $labels.kind }} model is over a week old.

      - alert: TrainingFails
        expr: slatewise_trainings_total{outcome="failed"} > 0 unless slatewise_trainings_total == slatewise_trainings_total offset 1h
        labels: { severity: warning }
        annotations:
          summary: Training the {{ $labels.kind }} model failed. The last one is still served.
