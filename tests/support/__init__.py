def __getattr__(name):
    """Late, since a test's new process imports the small models before it imports the package."""
    if name != "simulated_gpu":
        raise AttributeError(name)
    from .gpu import simulated_gpu

    return simulated_gpu
