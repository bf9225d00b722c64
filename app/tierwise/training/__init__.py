"""Fits gates and certifies thresholds. It loads scikit-learn, so serving never imports it."""
