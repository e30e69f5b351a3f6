"""The cuDNN engine, which serves every GPU from Ampere on."""
