"""How each runtime names and packs quantized weights. No layout knows another."""
