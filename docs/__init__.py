"""The manual, and the code that draws its pictures and fills its tables."""
