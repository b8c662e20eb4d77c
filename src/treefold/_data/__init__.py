"""Getting examples to a model: stored weaves, and batches of even size."""
