"""Imported once by the process that runs are forked from, so that none loads TensorFlow anew."""

from tfa_ext.cli import process

process.load_package()
