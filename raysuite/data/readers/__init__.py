"""Readers that convert input files to Arrow tables."""
