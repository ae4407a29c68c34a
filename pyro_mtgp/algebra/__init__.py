"""Pure tensor functions, with no Pyro in them. Everything here expects float64."""
