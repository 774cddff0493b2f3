"""Decides what happens to each layer of a model that has no weights yet."""
