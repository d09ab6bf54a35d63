"""Mathematics on results and on weights: intervals, Pareto fronts, spectra and drift."""
