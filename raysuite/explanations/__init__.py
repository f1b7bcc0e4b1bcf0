"""Word attributions, and the corpus statistics and tests that are computed from them."""
