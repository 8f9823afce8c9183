"""Running a diffusers pipeline on prompts, to calibrate its denoisers or to judge them."""
