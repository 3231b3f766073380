"""Trying the rewrite on a whole model, without leaving a trace on it."""
