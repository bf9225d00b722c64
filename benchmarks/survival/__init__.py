"""Injects faults into the dependencies of two serving replicas, and checks for data loss."""
