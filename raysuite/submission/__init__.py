"""Submit raysuite commands as jobs to a Ray cluster."""
