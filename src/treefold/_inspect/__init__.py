"""Look at what a model does when it is batched."""
