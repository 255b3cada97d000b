"""What `uad compare` computes."""
