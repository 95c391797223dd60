"""From users' files to a Problem."""
