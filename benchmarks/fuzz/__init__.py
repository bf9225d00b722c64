"""Fuzzes the parsers and the HTTP API."""
