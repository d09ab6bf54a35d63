"""Sweep files and profiles: reading them, checking them, and expanding their grids."""
