"""Self-contained reports of a cascade's saving and its cost in quality."""
