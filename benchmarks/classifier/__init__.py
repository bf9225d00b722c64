"""Benchmarks of the local classifier, as a tier and as a gate."""
