"""Decides whether two responses are equivalent."""
