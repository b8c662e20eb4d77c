"""All that depends on torch's private names, its per-thread state or its version."""
