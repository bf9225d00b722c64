"""The tables that hold users' text, and their expiry and erasure."""
