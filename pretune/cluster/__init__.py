"""Ray: starting or joining it, sharing out its nodes, running work on them, and submitting searches as jobs."""
