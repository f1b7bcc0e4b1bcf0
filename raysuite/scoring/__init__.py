"""Computes predictions, word attributions and metrics from a saved model and documents."""
