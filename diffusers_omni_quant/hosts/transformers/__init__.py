"""Models of transformers: the text encoders."""
