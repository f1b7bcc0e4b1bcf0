"""Hyperparameter sweeps: training trials on Ray Tune, compared by their dev metrics.

A point is one hyperparameter configuration on one dataset. A trial trains a point with one seed.
"""
