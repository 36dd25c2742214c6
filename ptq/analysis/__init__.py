"""Facts about a graph, each found in one place."""
