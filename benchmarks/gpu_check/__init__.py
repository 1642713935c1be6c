"""`make gpu-check`: check and time the embedded engine on whatever GPU is at hand."""
