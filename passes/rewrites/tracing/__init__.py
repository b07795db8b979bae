"""What changes while AOTAutograd traces."""
