"""What a problem is: an expression graph, experiments, and the code made from them."""
