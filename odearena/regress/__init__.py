"""Sets two versions up, and measures them in turns."""
