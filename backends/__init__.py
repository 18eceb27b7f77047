"""One module or package for each family of devices. Installed as `devshim.backends`."""
