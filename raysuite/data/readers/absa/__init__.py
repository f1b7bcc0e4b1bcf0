"""Readers for aspect-based sentiment analysis (ABSA) data: aspects, opinions and parses."""
