"""Where work is done: in processes that are watched, on this machine or on a cluster."""
