"""Evaluates every threshold on recorded responses, with no upstream calls."""
