"""What turns inputs into a score for each cut."""
