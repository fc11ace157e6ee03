"""The part interface, and the registry that finds the parts and joins their parameters."""
