"""What the proxy and the workers share: the compiled configuration and the command executor."""
