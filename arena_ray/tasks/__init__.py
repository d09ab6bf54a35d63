"""Training sets and benchmarks: where their rows come from, how they are put to a model, and how replies are graded."""
