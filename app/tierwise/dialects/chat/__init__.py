"""Chat Completions, the dialect that the others convert to and from."""
