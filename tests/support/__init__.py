from .gpu import simulated_gpu

__all__ = ["simulated_gpu"]
