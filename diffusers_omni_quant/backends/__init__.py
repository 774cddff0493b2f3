"""Prepare a layer and give it its weight. Nothing here knows of diffusers or transformers."""
