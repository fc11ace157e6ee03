"""What parts need of images, computed once: features in the cache, and pixels and patch tokens in memory."""
