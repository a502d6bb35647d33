"""The script for launchers: deepspeed dstrain/train_net.py --config_file x.yaml"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder first on the path, where its `data` and `models` would hide a user's own.
    package = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package] + [str(package.parent)]

    from dstrain.cli.train import main

    main(sys.argv[1:])
