"""What is drawn from stored runs and studies: one document, in several formats."""
