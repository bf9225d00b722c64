"""Simulated traffic through the real sampler, detector, intervals and certificates."""
