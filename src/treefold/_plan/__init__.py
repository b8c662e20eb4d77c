"""Tape in, frozen plan out. Only integers pass through, so it needs no model or device."""
