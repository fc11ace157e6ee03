"""The papers' tables: how to run each, and what was published."""
