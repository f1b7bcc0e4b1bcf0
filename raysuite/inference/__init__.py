"""Runs a model over corpora, in this process or on Ray, and aggregates the results."""
