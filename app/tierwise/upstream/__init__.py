"""Model clients, deployment pools, transports and prices."""
