"""Comparisons with what people would use otherwise. `make bench` runs them; docs/performance.md has the figures."""
