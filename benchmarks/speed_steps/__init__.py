"""The workloads that `speed.py` times, and their raysuite and transformers implementations."""
