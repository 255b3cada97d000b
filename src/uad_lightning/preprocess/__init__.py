"""From raw scans to a common space, on ANTs."""
