"""Typed settings, and loading them from files and overrides."""
