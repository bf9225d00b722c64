"""The lab figures of docs/measurements.md."""
