"""What `uad compare` writes."""
