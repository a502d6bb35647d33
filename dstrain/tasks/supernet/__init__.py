"""BigNAS: training a supernet, and finding and exporting the best subnet for a budget."""
