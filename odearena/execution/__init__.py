"""Where work is done: in worker processes with limits, on this machine or on a Dask cluster."""
