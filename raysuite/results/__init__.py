"""The schemas of the public functions' results, which are plain dictionaries at run time.

The `#:` comment of each key is its description in docs/python-api.md. These modules import only the
standard library. Scores are fractions from 0 to 1, and None where they do not apply.
"""
