"""The real proxy over simulated models and traffic."""
