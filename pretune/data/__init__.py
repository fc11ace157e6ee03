"""Sources of labelled images, their splits, and the few-shot draw."""
