"""`python -m tfa_ext` is `tfa-ext`."""

from tfa_ext.cli import main

if __name__ == "__main__":
    main()
