"""Requests and responses as numbers, schemas and validity checks."""
