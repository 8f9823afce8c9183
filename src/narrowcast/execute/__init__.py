"""Carrying out a plan, on threads or on a cluster, so that it can be resumed."""
