"""What a model holds, or would hold once loaded."""
