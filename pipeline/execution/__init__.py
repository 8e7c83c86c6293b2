"""Run tasks on threads or Dask within a memory budget, and resume after a kill."""
