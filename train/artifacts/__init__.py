"""Read and write saved runs and score files, without torch."""
