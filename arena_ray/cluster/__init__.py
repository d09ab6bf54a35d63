"""A Ray cluster: joining or starting one, its slots, its bad nodes, and groups of training workers on it."""
