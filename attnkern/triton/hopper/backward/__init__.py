"""The backward pass in five MMAs: a program owns a tile of keys, and adds its share of dQ to memory by TMA."""
