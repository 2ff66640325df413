"""Scorers, and the `Ranker` that grades with one. Importing them needs no torch."""
