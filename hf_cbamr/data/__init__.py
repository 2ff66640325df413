"""Sources of graded images and text, read into splits that do not leak."""
