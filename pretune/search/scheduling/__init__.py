"""Ray: starting or joining it, sharing out its nodes, and running trials and extraction on them."""
