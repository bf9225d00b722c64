"""Autopilot over recorded answers, through the same decisions that a live route makes."""
