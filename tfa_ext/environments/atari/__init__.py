"""Atari games, natively batched or one by one."""
