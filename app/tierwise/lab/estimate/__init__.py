"""Estimates the saving on a log of past traffic, with autopilot's own decisions."""
