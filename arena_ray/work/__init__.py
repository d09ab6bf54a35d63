"""The kinds of work: train, generate, grade, weigh, probe and decompose. Each is next to its key and its recipe."""
