"""What `uad scan-study` computes."""
