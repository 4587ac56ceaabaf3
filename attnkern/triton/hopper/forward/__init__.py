"""The forward pass: consumers ping-pong on the tensor cores, and one program works through many tiles."""
