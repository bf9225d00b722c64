"""Types and utilities that every other layer imports."""
