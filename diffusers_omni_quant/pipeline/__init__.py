"""Whole pipelines: what happens to each component, loading, quantizing in place, placing and calling."""
