"""Lightning hooks and loggers."""
