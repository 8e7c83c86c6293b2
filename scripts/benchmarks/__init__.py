"""Benchmark barstore against its peers, the other tools that do the same job. See scripts/bench."""
