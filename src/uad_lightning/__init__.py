"""Unsupervised anomaly detection in brain MRI and PET."""
