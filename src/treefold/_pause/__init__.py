"""Let examples wait for values side by side, without seeing one another's state."""
