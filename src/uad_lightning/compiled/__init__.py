"""What the numba kernels are built from: compilation, caching, and vector types."""
