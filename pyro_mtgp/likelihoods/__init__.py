"""Distributions of observations given latent values."""
