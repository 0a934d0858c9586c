"""Networks and the one masked action distribution."""
