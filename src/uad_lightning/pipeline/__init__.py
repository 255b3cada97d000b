"""From a trained run to score maps and metrics."""
