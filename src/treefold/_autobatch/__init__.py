"""Record ordinary Python, written for one example, into the engine."""
