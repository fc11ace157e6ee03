"""Frozen vision-language models: loading them, and their two towers."""
