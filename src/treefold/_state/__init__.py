"""The Python state that code can reach: finding it, noticing changes, and putting it back."""
