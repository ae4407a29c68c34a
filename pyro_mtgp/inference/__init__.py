"""Guides and optimisers for Pyro's own inference algorithms."""
