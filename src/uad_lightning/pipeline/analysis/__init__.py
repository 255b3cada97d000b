"""What `uad analyse` computes."""
