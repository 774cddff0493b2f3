"""Opens a model's files and applies its plan, with no knowledge of the loaders of diffusers and transformers."""
