"""Variables, their supports, and factors over them."""
