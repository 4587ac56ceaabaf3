"""What attention should return, in float64, and how far from it a result may be. They know nothing of attnkern."""
