"""Loom: hand-woven calls, recorded straight onto the engine's tape."""
