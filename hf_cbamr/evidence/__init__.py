"""Measure scored rows, and hold the results."""
