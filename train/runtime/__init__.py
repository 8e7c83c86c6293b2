"""Choose devices, join torchrun's ranks, defer signals and run background threads."""
