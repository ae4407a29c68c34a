"""The Gaussian processes, as Pyro primitives."""
