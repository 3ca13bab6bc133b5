import os
import sys

# `python -m` puts the working folder first on the import path, where a file such as kernels.py would hide a package.
if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from minedraft.cli.main import main

raise SystemExit(main())
