"""Robustness tests: generating and validating perturbed texts, and scoring models on them."""
