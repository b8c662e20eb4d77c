"""What an operation is: its arguments, its results, its name and its probed types."""
