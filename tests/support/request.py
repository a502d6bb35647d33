"""What `dstrain train` makes of its arguments."""

from dstrain.cli.request import read_config, read_flags


def read_request(arguments):
    flags, overrides = read_flags(arguments)
    return flags, read_config(flags, overrides)
