"""Status and dashboard queries. Each reads tallies or a bounded range of an index."""
