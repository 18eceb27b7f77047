"""One module for each thing adapted. Installed as `devshim.patches`."""
