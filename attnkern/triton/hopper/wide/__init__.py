"""The forward pass for heads wider than 256 and for latent attention, whose output needs two warpgroups' registers."""
