"""Selects the tiers for a request, and runs the cascade."""
