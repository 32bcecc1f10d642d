"""Where units run: on threads, in processes or on Dask."""
