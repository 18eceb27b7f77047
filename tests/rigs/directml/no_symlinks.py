"""A pytest plug-in. Wine reports that it has made a symbolic link, and makes none, so Hugging Face's cache loses files.

Here the call is refused, as Windows refuses it to most users, and the cache then copies.
"""

import os


def _refuse(*args, **kwargs):
    raise OSError("Wine makes no symbolic links")


os.symlink = _refuse
