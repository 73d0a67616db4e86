"""Code that several frameworks' folders share. No module here imports a framework other than torch."""
