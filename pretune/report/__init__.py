"""Results and declarations, laid out for people."""
