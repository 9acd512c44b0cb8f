"""The same as `tfa-ext dqn`. Run it with --help to list the flags."""

import sys

from tfa_ext.cli import main

if __name__ == "__main__":
    main(["dqn", *sys.argv[1:]])
