"""Inference for model files of format version 1, which locate an object by a template instead of a U-Net.

Those files contain a correlation filter and a patch network for each structure. Neither is trained any more.
"""
