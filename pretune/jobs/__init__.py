"""Searches as jobs on a Ray cluster, through its Jobs API."""
