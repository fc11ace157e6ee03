"""Two searches' winners, or two prompts, paired on their common test images."""
