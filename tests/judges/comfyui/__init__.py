"""ComfyUI and ComfyUI-GGUF as judges, from installations that the user has."""
