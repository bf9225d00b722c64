"""The request pipeline, with its cache, capacity limits and ledger recorder."""
