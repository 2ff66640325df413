"""Compare objectives and settings over seeds and folds, with paired intervals."""
