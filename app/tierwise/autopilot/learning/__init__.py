"""Certification campaigns: examples, trials and the race between cheap tiers."""
