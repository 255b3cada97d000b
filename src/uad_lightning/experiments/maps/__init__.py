"""`uad evaluate --maps`: another tool's anomaly maps, measured as a run's own would be."""
