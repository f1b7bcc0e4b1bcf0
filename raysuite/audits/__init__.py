"""Analyses of scored corpora, and the tables and summary of an audit directory."""
