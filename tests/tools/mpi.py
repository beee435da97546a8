"""Builds the layer of a test image with Open MPI, Python and mpi4py: `mpi.py FOLDER` leaves `layer.tar.gz` there.

It needs root.
"""

from __future__ import annotations

import sys
from pathlib import Path

from debian import bootstrap, build_layer

if __name__ == "__main__":
    build_layer(Path(sys.argv[1]), lambda _, root: bootstrap(root, ["python3-mpi4py"], []))
