"""The command-line interface, which parses arguments and prints the public functions' results."""
