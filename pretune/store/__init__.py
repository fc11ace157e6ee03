"""What a search keeps on disk, and which changes to it a folder takes."""
