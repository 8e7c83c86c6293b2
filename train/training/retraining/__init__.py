"""The parts of a walk-forward: its periods, its folder and its summary. See ../retrain.py."""
