"""Choose the order of the windows. samplers.py explains how to add a sampler."""
