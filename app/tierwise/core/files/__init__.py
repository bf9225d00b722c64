"""Reads tables and JSON streams, and writes files atomically."""
