"""The steps of one audit, its budget, and the baseline cost that it measures."""
