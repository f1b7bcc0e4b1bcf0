"""The `check` and `doctor` diagnostics for a new machine or cluster."""
