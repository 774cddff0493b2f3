"""Where weights come from: references, the Hub, and files as lazy tensors."""
