"""What `dstrain train` makes of its arguments."""

from dstrain.cli.request import read_config, read_flags, request_from


def read_request(arguments):
    flags, overrides = read_flags(arguments)
    return read_config(request_from(flags), overrides)
