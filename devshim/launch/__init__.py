"""Starting a program, and its Python children, under devshim."""
