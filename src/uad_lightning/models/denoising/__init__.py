"""Methods that learn to undo a corruption of healthy slices: noise, or made-up anomalies."""
