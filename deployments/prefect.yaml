# A nightly build on a Prefect work pool. See docs/unattended.md.
#
#   prefect work-pool create tokenmill --type process
#   TOKENMILL_RECIPE=/recipes/mix.yaml prefect deploy --prefect-file deployments/prefect.yaml --all
#   prefect worker start --pool tokenmill
name: tokenmill

# The flow comes from the installed package, so a worker has nothing to pull.
pull: []

deployments:
  - name: nightly
    entrypoint: tokenmill.flows.build.build_flow
    parameters:
      # An absolute path or a URL: a run starts in a temporary folder.
      recipe: "{{ $TOKENMILL_RECIPE }}"
      # dask: tcp://dask-scheduler:8786
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    # No concurrency_limit: Prefect ends such a run if its server is away when the lease is renewed.
    # For one build at a time, start the worker with --limit 1.
    work_pool:
      name: tokenmill
