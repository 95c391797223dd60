"""A document on the terminal, as Markdown and as a page; a table as CSV and LaTeX."""
