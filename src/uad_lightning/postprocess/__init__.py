"""From score maps to decisions: filters, calibration, clusters and atlas regions."""
