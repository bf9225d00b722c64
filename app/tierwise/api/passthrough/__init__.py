"""Relays the endpoints that no route serves, such as files and audio, to a provider."""
