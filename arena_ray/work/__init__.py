"""The five kinds of work: train, generate, grade, probe and decompose. Each is next to its key and its recipe."""
