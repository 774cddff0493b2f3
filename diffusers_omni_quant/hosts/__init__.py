"""Everything that knows about diffusers, transformers and peft."""
