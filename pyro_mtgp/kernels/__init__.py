"""Input kernels, and coregionalisation across tasks."""
