"""The kinds of layer that a GPU model is made of. Each prices its own time, weights and KV."""
