"""From a checked sweep to the work that it stands for, each piece named by its content."""
