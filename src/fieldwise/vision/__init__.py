"""Stereo matching and denoising, as energies on the pixel grid."""

from fieldwise.vision.denoising import denoise
from fieldwise.vision.stereo import StereoResult, build_stereo_model, match_stereo

__all__ = ["StereoResult", "build_stereo_model", "denoise", "match_stereo"]
