"""ComfyUI's text encoder and VAE files, and finding them in its folder."""
