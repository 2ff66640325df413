"""The parts of promise.py. To cover a new feature, add a kind to kinds.py."""
