"""Typed results, and their tables, plots, card and page."""
