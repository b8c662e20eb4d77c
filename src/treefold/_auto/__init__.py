"""Decide which way each function goes that nobody has marked: traced whole, or run as Python."""
