"""The executor that is a Dask cluster. Only this package imports Dask."""
