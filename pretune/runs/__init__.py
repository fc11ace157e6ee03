"""What runs leave behind: their records, the folder that holds them, and the verdict that they add up to."""
