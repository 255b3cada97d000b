"""The segmenter that teaches itself on healthy scans, and its parts."""
