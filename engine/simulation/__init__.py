"""Generation and repair of training data by ray casting."""
