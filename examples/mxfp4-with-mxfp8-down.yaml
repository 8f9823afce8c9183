# MXFP4 everywhere, but down projections, which suffer most from four bits, fall back to MXFP8.
version: 1
method: mxfp4
rules:
  - match: "*.down_proj"
    method: mxfp8
