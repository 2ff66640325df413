"""Rankers on disk and on the Hub: export, card, push and prediction."""
