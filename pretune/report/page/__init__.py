"""A search as one HTML page. Each section is made of plain blocks, which one template lays out."""
