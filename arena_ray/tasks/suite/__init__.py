"""The built-in general benchmarks. They are this project's own text, and need no download."""
