"""A solver call from a user's script: capturing it, making it again, and its reference."""
