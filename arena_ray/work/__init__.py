"""The kinds of work, each beside its key and its recipe, and the graph that they form."""
