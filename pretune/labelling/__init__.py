"""Labelling an unsorted folder: which images to ask about, the table of the answers, and the page that asks."""
