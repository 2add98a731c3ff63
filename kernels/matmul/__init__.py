"""Matrix products, with their activation or residual fused in."""
