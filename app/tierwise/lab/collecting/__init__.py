"""Sends every task to every tier, and records the responses as traces."""
