import sys

from dcp_cupy._cli import main

if __name__ == "__main__":
    sys.exit(main())
