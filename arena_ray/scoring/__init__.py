"""From a plan and the store to scores: one point, the best of several, and the rows of the tables."""
