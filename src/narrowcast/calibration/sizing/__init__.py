"""Mixing formats so as to lose least within a size. Needs no torch."""
