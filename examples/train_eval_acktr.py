"""The same as `tfa-ext acktr`. Run it with --help to list the flags."""

import sys

from tfa_ext.cli import main

if __name__ == "__main__":
    main(["acktr", *sys.argv[1:]])
