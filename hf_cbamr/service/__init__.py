"""A ranker in service: the monitor."""
