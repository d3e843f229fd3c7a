import sys

from rope_patch._cli import main

if __name__ == "__main__":
    sys.exit(main())
