"""Formulas, with no I/O."""
