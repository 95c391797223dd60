"""Shows a document in a terminal, a notebook, Markdown or a page, and exports its tables."""
