"""The one owner of where a tensor lives: on the GPU, in host memory or in a file, and when it moves."""
