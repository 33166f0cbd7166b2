"""gradmend in Jupyter and Colab: `.ipynb` files for `run` and `fix`, and the `%%gradmend` magic."""
