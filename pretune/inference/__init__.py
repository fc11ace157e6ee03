"""Using a saved prompt: classifying images, scoring it on any data, and reading its context as words."""
