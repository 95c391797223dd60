"""The right answers, by methods that no backend uses."""
