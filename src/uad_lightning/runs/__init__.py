"""Configs, and the run folder with what it stores."""
