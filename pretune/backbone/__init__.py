"""Frozen vision-language models: loading, their two towers, and the cache of image features."""
