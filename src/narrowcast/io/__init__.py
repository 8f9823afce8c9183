"""Where files are: folders, the hub, and outputs that appear whole. It knows no tensor."""
