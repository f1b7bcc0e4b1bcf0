"""The public functions, which the command-line interface also calls."""
