"""Tests against real, small models, which `python -m tests.real_models.prepare` fetches."""
