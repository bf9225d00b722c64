"""Connections, the schema and migrations."""
