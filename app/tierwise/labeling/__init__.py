"""Blind labelling sheets."""
