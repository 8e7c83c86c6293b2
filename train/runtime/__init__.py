"""Devices, torchrun, signals and background threads."""
