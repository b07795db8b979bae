"""What is handed to the libraries of matrix products, once the work around those is known."""
