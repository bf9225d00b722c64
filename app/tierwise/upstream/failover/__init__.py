"""Deployment pools: load balancing, circuit breakers and retries."""
