"""Checkpoints, ours and others': reading them into updates, and writing them out again."""
