"""The one door to disks and fsspec: ranges, safe writes, locks and retries."""
