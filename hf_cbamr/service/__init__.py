"""A ranker in service: the server and the monitor."""
