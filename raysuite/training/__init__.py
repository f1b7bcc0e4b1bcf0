"""The objective, the one training loop and its Ray Train launcher."""
