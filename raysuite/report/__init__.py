"""Render the tables and summaries of finished commands as self-contained HTML pages."""
