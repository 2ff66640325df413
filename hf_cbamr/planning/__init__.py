"""How many rows a budget needs, and how many of them to hold out."""
