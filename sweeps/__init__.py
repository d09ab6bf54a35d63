"""The shipped sweep files and profiles."""
