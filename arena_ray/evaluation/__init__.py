"""Scoring points: the units of work, what is stored of them, and the table of results."""
