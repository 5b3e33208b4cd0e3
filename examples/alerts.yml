# Prometheus alert rules for a store, from SchedulerCollector(jobs). See docs/operating.md.
#
# Each process that exports a store's figures gives the same ones, so the rules drop `instance`.
groups:
  - name: aiodefer
    rules:
      - alert: StoredJobsAreLate
        expr: max without (instance) (aiodefer_task_lateness_seconds) > 300
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.task }} has waited {{ $value | humanizeDuration }} for a worker"
          description: Start more workers, or look for runs that hang, with `aiodefer stats`.

      - alert: SeriesIsFailing
        expr: max without (instance) (aiodefer_task_series_failing) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The last slot of a series of {{ $labels.task }} failed"
          description: "`aiodefer history URL --outcome failed --json` has the traceback."

      - alert: NoWorkerIsLive
        expr: max without (instance) (aiodefer_store_workers) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No worker has announced itself to the store
          description: Workers of aiodefer 0.1 never do.

      - alert: TaskHasNoWorker
        expr: >
          max without (instance) (aiodefer_task_workers) == 0
          and max without (instance) (aiodefer_task_jobs_pending - aiodefer_task_series_orphaned) > 0
          unless max without (instance) (aiodefer_task_paused) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.task }} has pending jobs, and no live worker claims them"
          description: Check that a worker registers the task, and serves its queue.

      - alert: SeriesIsOrphaned
        expr: max without (instance) (aiodefer_task_series_orphaned) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "No live worker declares the series {{ $labels.task }}"
          description: If the code has dropped it, cancel its key. If not, its workers are down.

      # The other rules are silent while there are no figures.
      - alert: StoreIsDown
        expr: max without (instance) (aiodefer_store_up) == 0 or absent(aiodefer_store_up)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No process can read the job store, or none is exporting its figures
