"""The segmentation network: one 2.5D U-Net for all structures, applied slice by slice."""
