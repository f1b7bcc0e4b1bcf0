"""Input data: file readers, corpora, splits, tokenization and batching."""
