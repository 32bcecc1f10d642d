"""The Prefect flow, and the servers and schedules that run it."""
