"""The types of layer. Each loads its weights, names the tensors of its state, and has a `forward`."""
