"""The errors that devshim raises."""


class DevshimError(RuntimeError):
    """devshim cannot do what was asked. The message gives the cause and the way out."""


class UsageError(DevshimError):
    """An option or a command line is wrong."""


class NeedsCudaError(DevshimError):
    """The program reached something that only a real CUDA device can do."""
