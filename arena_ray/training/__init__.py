"""A run, the terms of its objective, and the one step loop that trains it."""
