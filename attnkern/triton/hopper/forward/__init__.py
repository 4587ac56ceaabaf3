"""The forward pass: consumers take turns on the tensor cores, and one program works through many tiles."""
