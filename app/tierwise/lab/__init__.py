"""Offline work."""
