"""The entry point of `python -m raysuite`."""

from raysuite.cli.main import main

main()
