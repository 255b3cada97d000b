"""The volume auto-encoder, and the parts of its loss that make the variants."""
