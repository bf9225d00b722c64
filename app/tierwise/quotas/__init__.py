"""Client keys, budgets and rate limits."""
