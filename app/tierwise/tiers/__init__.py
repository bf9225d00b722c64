"""Tiers produce responses: by calling a model, or locally."""
