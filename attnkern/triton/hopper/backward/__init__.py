"""The backward pass in five products: a program owns a tile of keys, and adds its share of dQ to memory by TMA."""
