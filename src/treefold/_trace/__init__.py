"""Turn code that was written for one example into code for a batch."""
