"""The crew that is a Dask cluster. Only this package imports Dask."""
