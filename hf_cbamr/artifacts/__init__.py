"""Exports on disk and on the Hub: manifests, atomic writing and transport."""
