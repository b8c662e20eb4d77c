"""Variables, their gradients and scopes, and the sessions that hold their values."""
