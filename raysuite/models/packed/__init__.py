"""The fast path: transformers' own layers and weights, run on packed tokens."""
