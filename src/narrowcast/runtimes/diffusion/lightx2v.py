"""What LightX2V fails on."""

from narrowcast.runtimes.runtime import Runtime

LIGHTX2V = Runtime("LightX2V", has_family_table=True)
