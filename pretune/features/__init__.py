"""What parts need of images, computed once and kept in the cache."""
