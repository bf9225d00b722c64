"""Turns YAML into validated settings."""
