"""One example's calls, kept for reuse: making, merging and storing them."""
