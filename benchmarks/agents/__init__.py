"""Agents through the proxy: real clients, a long conversation's cost, and latency."""
