"""What `select` does: ask for the labels of a few rows of a pool, to train or to certify a ranker."""
