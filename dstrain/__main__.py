"""The `dstrain` command for launchers that take a module: torchrun -m dstrain train ..."""

from dstrain.cli.main import main

if __name__ == "__main__":
    main()
