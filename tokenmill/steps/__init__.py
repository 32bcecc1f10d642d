"""The steps of a build. Prefect and `--direct` call the same ones."""
